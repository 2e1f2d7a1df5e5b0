"""The kinds of JAX's primitives, as sets of their names."""

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# The step is differentiated already, so remats and custom derivatives are plain calls too.
CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", *CUSTOM_DERIVATIVES)
# Arithmetic that can turn finite numbers into NaN or inf, each element of its result by itself.
ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "integer_pow", "square", "sqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "lgamma", "digamma", "erf_inv", "sin", "cos", "tan"),
    *("asin", "acos", "sinh", "cosh", "acosh", "atanh", "rsqrt", "convert_element_type"),
}
# These give their operand again, at most in another dtype or on other devices.
SAME_VALUES = {
    *("copy", "name", "stop_gradient", "convert_element_type"),
    *("sharding_constraint", "reshard", "device_put", "optimization_barrier"),
}
# These only pick, repeat or rearrange elements.
MOVES = {
    *SAME_VALUES,
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "gather"),
    *("concatenate", "stack", "unstack", "split", "rev", "tile", "pad"),
}
# These give their operand's elements a new shape or place, and drop or change none.
KEEP_ALL_VALUES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "copy_p", "device_put"),
    *("pvary", "reshard", "sharding_constraint", "stop_gradient"),
}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# In these, each element of the result comes from the operands' elements at its own place.
EACH_BY_ITSELF = {
    *ELEMENTWISE,
    *SAME_VALUES,
    *COMPARISONS,
    *("abs", "neg", "sign", "max", "min", "clamp", "select_n", "floor", "ceil", "round", "tanh"),
    *("logistic", "erf", "erfc", "atan", "atan2", "asinh", "cbrt", "is_finite", "and", "or"),
    *("not", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic", "conj", "real"),
    *("imag", "complex", "reduce_precision", "nextafter", "one_minus_square", "pvary", "psum"),
    *("psum_invariant", "pmax", "pmin"),
}
# These keep every axis where it is, and move, cut or combine elements along some.
SHIFTS = {
    *("slice", "dynamic_slice", "split", "concatenate", "tile", "pad", "rev", "sort", "top_k"),
    *("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "fft", "all_gather"),
    *("reduce_window_max", "reduce_window_min", "reduce_window_sum"),
}
REDUCTIONS = {
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("argmax", "argmin"),
}
PRODUCTS = ("dot_general", "conv_general_dilated")
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
DRAWS = ("random_bits", "random_gamma")
REF_WRITES = ("swap", "addupdate")

# These call a function of the user's, which is their parameter "callback".
CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback"})
HOST_CALLS = {*CALLBACKS, "debug_print", "buffer_callback"}
