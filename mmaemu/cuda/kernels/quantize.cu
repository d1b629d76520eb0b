// x times its scale, rounded once.
#include "elements.cuh"
#include "generated/QuantizeArguments.h"

INLINE double load_real(const u8* address, Format format) {
  return format.size == 8 ? __ldg((const double*)address) : decode(load_code(address, format.size), format);
}

// Round to the format's precision, as if its exponent had no upper limit.
INLINE double round_to(double y, Format format, bool ties_away) {
  const double magnitude = fmin(fabs(y), 2. * format.largest);
  const int last = max(exponent_of(magnitude), format.min_exponent) - format.fraction_bits;
  const double places = magnitude * double_power(-last);
  return y != y ? y : copysign((ties_away ? round(places) : rint(places)) * double_power(last), y);
}

OPERATION_KERNEL(quantize, QuantizeArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  const Format out = arguments.out_format;
  const double scale =
      arguments.scales.data ? load_real(element.in(arguments.scales), arguments.scales_format) : arguments.scale;
  double y = __dmul_rn(load_real(element.in(arguments.x), arguments.x_format), scale);
  if (arguments.ties_away || !arguments.saturate) y = round_to(y, out, arguments.ties_away);
  const u32 overflows = !arguments.saturate && fabs(y) > out.largest;  // Inf's code follows that of the largest number
  store_code(element.in(arguments.out), out.size, encode_saturated(y, out) + (overflows << out.ignored_bits));
}
