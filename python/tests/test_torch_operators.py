"""The back end against eager mode, on PyTorch's own OpInfo samples. `scripts/test-all` installs PyTorch."""

import copy
import os

import pytest

torch = pytest.importorskip("torch", reason="NOT TESTED: scripts/test-all installs PyTorch")

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

import anyshape.torch  # noqa: E402
from anyshape.torch import _decompositions, _lowering  # noqa: E402

SAMPLES = 24 if os.environ.get("ANYSHAPE_SWEEP") == "all" else 6

NAMES = """
abs acos acosh add addmm alias_copy all amax amin any arange argmax argmin argsort as_strided asin asinh atan atan2 atanh
baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm cat cdist ceil chunk
clamp clamp_max clamp_min clone constant_pad_nd cos cosh cumprod cumsum diagonal div dot einsum eq erf exp expand expm1
fill flip floor floor_divide fmod full full_like gather ge grid_sampler_2d gt index_add index_copy index_put index_select
isinf isnan le linalg.vector_norm log log10 log1p log2 log_softmax logical_and logical_not logical_or logical_xor
logsumexp lt masked_fill masked_scatter matmul max maximum mean min minimum mm mul mv narrow native_layer_norm ne neg nonzero
permute pow prod reciprocal remainder repeat reshape roll round rsqrt scatter scatter_add scatter_reduce select select_scatter
sigmoid sign sin sinh slice slice_scatter softmax sort split split_with_sizes sqrt squeeze stack std sub sum t tan tanh
topk transpose tril triu trunc unbind unsqueeze var var_mean view where __getitem__
""".split()
LAYERS = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d
conv_transpose1d conv_transpose2d elu embedding embedding_bag gelu grid_sample group_norm hardswish hardtanh instance_norm
interpolate layer_norm leaky_relu linear max_pool1d max_pool2d max_pool3d pad pdist pixel_shuffle relu rms_norm
scaled_dot_product_attention silu softplus unfold
""".split()
CHOSEN = {*NAMES, *(f"nn.functional.{name}" for name in LAYERS)}
INFOS = [info for info in op_db if info.name in CHOSEN]

# What PyTorch runs for some samples.
FALLBACKS = {
    "nn.functional.interpolate": "aten._upsample",
    "as_strided": "as_strided",
    "round": "round.decimals",
}


def samples(info, dtype):
    torch.manual_seed(0)
    found = [*info.sample_inputs("cpu", dtype)]
    # Dropout has no one answer, and `max_norm` changes the table in place.
    found = [it for it in found if not it.kwargs.get("dropout_p") and not it.kwargs.get("max_norm")]
    return found[:: -(-len(found) // SAMPLES)]


def cases():
    for info in INFOS:
        dtypes = [it for it in (torch.float32, torch.int64) if info.supports_dtype(it, "cpu")]
        for dtype, is_dynamic in [
            *((it, True) for it in dtypes[:1]),
            *((it, False) for it in dtypes),
        ]:
            name = f"{info.full_name}-{str(dtype)[6:]}-{'dynamic' if is_dynamic else 'static'}"
            yield pytest.param(info, dtype, is_dynamic, id=name)


@pytest.mark.parametrize(("info", "dtype", "is_dynamic"), [*cases()])
def test_opinfo(info, dtype, is_dynamic):
    chosen = samples(info, dtype)[:: 3 if is_dynamic else 1]
    calls = [((it.input, *it.args), it.kwargs) for it in chosen]

    def run_all(calls):
        return [info.op(*args, **named) for args, named in calls]

    torch.compiler.reset()
    anyshape.torch.REPORT.fallbacks.clear()
    compiled = torch.compile(
        run_all,
        backend=anyshape.torch.backend,
        dynamic=is_dynamic,
        options={"backend": "cranelift"},
    )
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        results = compiled(copy.deepcopy(calls) if info.name.endswith("_norm") else calls)
    for ours, theirs, sample in zip(results, run_all(calls), chosen, strict=True):
        if info.name == "topk" and not dtype.is_floating_point:
            # PyTorch leaves the order of ties open.
            ours, theirs = ours[0], theirs[0]
        close = {"rtol": 1e-4, "atol": 1e-4} if dtype.is_floating_point else {}
        torch.testing.assert_close(
            ours,
            theirs,
            equal_nan=True,
            msg=lambda it, sample=sample: f"{it}\n{sample.summary()}",
            **close,
        )
    allowed = FALLBACKS.get(info.name, "none")
    assert [it for it in anyshape.torch.REPORT.fallbacks if allowed not in it[0]] == []


def test_core_aten_is_covered():
    names = (
        it[6:].partition(".")
        for it in torch._C._dispatch_get_all_op_names()
        if it.startswith("aten::")
    )
    overloads = (
        getattr(getattr(torch.ops.aten, name), variant or "default") for name, _, variant in names
    )
    core = [it for it in overloads if torch.Tag.core in it.tags and "backward" not in str(it)]
    # PyTorch's tracing removes updates in place, splits composite operators, and answers questions about layouts.
    seen = [
        it
        for it in core
        if not it._schema.is_mutable and not it._can_decompose() and "sym_" not in str(it)
    ]
    known = _lowering.OPERATORS.keys() | _decompositions.table().keys()
    assert len(seen) > 150
    assert {str(it) for it in seen if it not in known} == {
        "aten._fft_c2r.default",
        "aten._fft_r2c.default",
    }
