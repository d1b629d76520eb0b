"""The calls that model instructions alone: arguments in, a plan out."""
