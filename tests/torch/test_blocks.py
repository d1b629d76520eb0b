"""Which code a block governs."""

import asyncio
import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import mmaemu

torch = pytest.importorskip("torch")

from tests.support.torch_blocks import A, B, block, in_force, values  # noqa: E402


def steps(preset):
    with block(preset):
        yield in_force()
        yield in_force()
    yield in_force()


def test_overlapping_generators_keep_their_own_blocks():
    first, second = steps(A), steps(B)
    seen = [(next(first), in_force(), next(second)) for _ in range(3)]
    assert seen == [(A, None, B), (A, None, B), (None, None, None)]
    assert in_force() is None


def test_a_suspended_block_outranks_its_callers_and_may_be_abandoned():
    inner = steps(A)
    next(inner)
    with block(B):
        assert (next(inner), in_force()) == (A, B)
        del inner
        assert in_force() is B


def test_a_block_opened_by_a_generators_callee_is_innermost():
    def outer():
        with block(A):
            yield block(B)(in_force)(), in_force()

    assert list(outer()) == [(B, A)]


def test_a_generator_takes_its_block_to_another_thread():
    generator = steps(A)
    next(generator)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(next, generator).result() is A
    assert list(generator) == [None]


def test_a_decorated_generator_is_emulated_at_each_step_and_at_its_end():
    seen = []

    @block(A)
    def echo():
        try:
            seen.append(((yield in_force()), in_force()))
            yield
        except KeyError:
            yield in_force()
        finally:
            seen.append(in_force())
        return "done"

    generator = echo()
    assert (next(generator), in_force(), generator.send(7), generator.throw(KeyError())) == (A, None, None, A)
    generator.close()
    assert seen == [(7, A), A]
    whole = echo()
    next(whole), next(whole)
    with pytest.raises(StopIteration, match="done"):
        next(whole)


@contextlib.contextmanager
def lent(preset):
    with block(preset):
        yield


@pytest.fixture
def lent_by_a_fixture():
    with lent(A):
        yield


def test_context_managers_and_fixtures_lend_their_blocks(lent_by_a_fixture):
    def generator():
        with contextlib.ExitStack() as stack:
            stack.enter_context(lent(B))
            yield in_force()

    with lent(B):
        assert in_force() is B
    assert [(inside, in_force()) for inside in generator()] == [(B, A)]


def test_blocks_may_end_out_of_order():
    first, second = block(A), block(B)
    first.__enter__(), in_force(), second.__enter__()
    first.__exit__(None, None, None)
    assert in_force() is B
    with pytest.raises(RuntimeError, match="already open"):
        second.__enter__()
    second.__exit__(None, None, None)
    assert in_force() is None


async def watch(turns):
    seen = set()
    for _ in range(turns):
        await asyncio.sleep(0)
        seen.add(in_force())
    return seen


def test_overlapping_tasks_keep_their_own_blocks():
    async def parent():
        with block(B):
            assert await asyncio.to_thread(in_force) is None
            return await asyncio.create_task(watch(4))

    async def main():
        return await asyncio.gather(block(A)(watch)(2), parent(), watch(6)), in_force()

    assert asyncio.run(main()) == ([{A}, {B}, {None}], None)


def test_async_generators():
    async def held():
        with block(A):
            yield await watch(1)
            yield await asyncio.create_task(watch(1))

    @block(B)
    async def decorated():
        yield await watch(1)

    async def main():
        return [(seen, in_force()) for stream in (held, decorated) async for seen in stream()]

    assert asyncio.run(main()) == [({A}, None), ({A}, None), ({B}, None)]


def test_calls_are_counted_by_the_innermost_block():
    x = values(8, 8)
    with block(A) as outer:
        torch.nn.functional.linear(x, x, x[0]), x.float() @ x.float()
        with block(B) as inner:
            x @ x, x @ x, x[None] @ x[None]
    assert (outer.calls, inner.calls) == ({"addmm": 1}, {"mm": 2, "bmm": 1})


def test_a_block_that_rerouted_nothing_warns_unless_it_failed():
    with pytest.warns(UserWarning, match="rerouted nothing") as caught, block(A, ops="fp8"):
        assert in_force() is None
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError), block(A):
        raise KeyError
    with pytest.raises(ValueError, match="ops must be one of"):
        mmaemu.emulate(ops="linear")


def test_every_operator_follows_blocks_that_overlap():
    def every_operator():
        with block("H100", ops="all") as run:
            x.rsqrt()
            yield run

    x = values(4, dtype=torch.float32)
    with block("H100", ops="all") as first:
        generator = every_operator()
        second = next(generator)
        x.rsqrt()
    torch.linalg.inv(x.view(2, 2)), x.rsqrt()
    assert (first.calls, second.calls, list(generator)) == ({"rsqrt": 1}, {"rsqrt": 1}, [])
    assert torch._C._len_torch_dispatch_stack() == 0


def test_what_cannot_take_every_operators_arithmetic_is_refused():
    x, w = values(8, 8).requires_grad_(), values(8, 8)
    with block("H100", ops="all"):
        y = x @ w
        with pytest.raises(mmaemu.NotReproducibleError, match="force_eager"):
            torch.compile(torch.mm, backend="eager")(w, w)
        with pytest.raises(mmaemu.NotReproducibleError, match="torch's mm"):
            w.float() @ w.float()
    with pytest.raises(mmaemu.NotReproducibleError, match=r"call backward\(\)"):
        y.backward(w)
