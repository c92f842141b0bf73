"""`torch.compile`, `torch.export` and custom operators. `scripts/test-all` installs PyTorch."""

import collections
import copy
import gc
import importlib.metadata
import runpy
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from models import python

torch = pytest.importorskip("torch", reason="NOT TESTED: scripts/test-all installs PyTorch")

from torch import nn  # noqa: E402
from torch.export import Dim, export  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import anyshape.torch  # noqa: E402
from anyshape.torch import stats  # noqa: E402

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    anyshape.torch.REPORT.counts.clear()
    anyshape.torch.REPORT.fallbacks.clear()
    with torch.no_grad():
        yield


def compiled(function, **options):
    return torch.compile(
        function, backend=anyshape.torch.backend, dynamic=True, fullgraph=True, options=options
    )


def check(function, *calls, fallbacks=0, **tolerances):
    ours = compiled(function)
    for args in calls:
        assert_close(ours(*args), function(*args), **{"rtol": 1e-4, "atol": 1e-5} | tolerances)
    assert stats()["fallbacks"] == fallbacks, anyshape.torch.summary()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.up = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 64)
        self.epsilon = 1e-6

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (it.unflatten(-1, (4, 8)).transpose(1, 2) for it in parts)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.gelu(self.up(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon)))


def test_one_compile_serves_every_size():
    check(Block(), *([torch.randn(*shape, 32)] for shape in [(2, 5), (3, 3), (7, 130)]))
    assert (stats()["graphs"], stats()["compiles"]) == (1, 1)


def test_the_documented_setting_makes_it_serve_size_one_too():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        check(Block(), *([torch.randn(*shape, 32)] for shape in [(3, 5), (1, 5), (2, 1), (1, 1)]))
    assert stats()["compiles"] == 1


def test_the_entry_point_needs_no_import_and_a_second_process_no_compile(tmp_path, monkeypatch):
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="anyshape"):
        pytest.skip("NOT TESTED: the package is not installed, as it is in scripts/test-all")
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path / "cache"))
    script = """if 1:
        import sys, torch
        torch.manual_seed(int(sys.argv[1]))
        model, x = torch.nn.Sequential(torch.nn.Linear(40, 40)), torch.randn(3, 40)
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(model, backend="anyshape", dynamic=True)(x), model(x))
        ours = sys.modules["anyshape.torch"]
        ours.wait_until_optimized()
        print(ours.stats()["compiles"])
    """
    assert [python(script, seed).split()[-1] for seed in "001"] == ["1", "0", "1"]


def test_the_package_does_not_import_pytorch():
    assert (
        python("import sys, anyshape, anyshape.numpy; print('torch' in sys.modules)").strip()
        == "False"
    )


def test_strides_and_aliases_are_those_of_eager_mode():
    def function(x, image):
        y = x.sin()
        return (
            x[1:, ::2],
            y,
            y.t(),
            y[0].expand(3, -1),
            x.t().cos(),
            x.clone(),
            F.max_pool2d(image + 1, 2),
        )

    ours = compiled(function)
    image = torch.randn(2, 3, 6, 8).contiguous(memory_format=torch.channels_last)
    for x in (
        torch.randn(4, 5),
        torch.randn(7, 9).t(),
        torch.randn(9, 20)[2:, ::3],
        torch.randn(5).expand(4, 5),
    ):
        results = ours(x, image)
        assert_close(results, function(x, image), check_stride=True)
        memory = [it.untyped_storage().data_ptr() for it in (x, *results)]
        assert [memory.index(it) for it in memory] == [0, 0, 2, 2, 2, 5, 6, 7]
    assert stats()["fallbacks"] == 0


def test_dense_tensors_cross_without_a_copy_and_results_stay_valid():
    double = compiled(lambda x: x * 2)
    for x in torch.randn(40, 50), torch.randn(40, 50).t():
        first = double(x)
        with torch.profiler.profile(profile_memory=True) as profile:
            second = double(x)
        assert [it.name for it in profile.events() if it.cpu_memory_usage > 0] == []
        second.zero_()
        assert_close(first, x * 2)


def test_updates_in_place_are_those_of_eager_mode():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys, self.steps = nn.Buffer(torch.zeros(2, 16, 4)), nn.Buffer(torch.tensor(0))

        def forward(self, new, at, values, start):
            self.keys.index_copy_(1, at, new)
            self.steps.add_(1)
            values[:, start : start + new.shape[1]] = new * self.steps
            return self.keys.sum(1) + values.sum(1), values[:, :start]

    models, values = (Cache(), Cache()), torch.zeros(2, 2, 16, 4).unbind()
    ours = compiled(models[0])
    for start, count in [(2, 3), (5, 2), (7, 4), (11, 5)]:
        args = torch.randn(2, count, 4), torch.arange(start, start + count)
        result = ours(*args, values[0], start)
        assert_close(result, models[1](*args, values[1], start))
        assert_close((models[0].state_dict(), values[0]), (models[1].state_dict(), values[1]))
        assert result[1].data_ptr() == values[0].data_ptr()
    assert stats()["fallbacks"] == 0


def test_inputs_that_overlap_see_each_others_updates():
    def function(a, b):
        a.mul_(2)
        return a[:3] + b

    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    results = torch.compile(function, backend=anyshape.torch.backend)(ours[:4], ours[2:5])
    assert_close((results, ours), (function(theirs[:4], theirs[2:5]), theirs))


def replace(model):
    model.up.weight = nn.Parameter(model.up.weight.data.mul_(2))


def assign(model):
    model.up.weight.data = torch.randn(64, 32)


CHANGES = [
    replace,
    assign,
    lambda model: model.up.weight[0].add_(1),
    lambda model: model.load_state_dict(Block().state_dict()),
    lambda model: model.load_state_dict(Block().state_dict(), assign=True),
    lambda model: setattr(model, "epsilon", model.epsilon + 1),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_never_gives_the_old_answer(change):
    model, x = Block(), torch.randn(2, 5, 32)
    ours = compiled(model, backend="cranelift")
    for _ in range(6):
        assert_close(ours(x), model(x), rtol=1e-3, atol=1e-3)
        change(model)
    # What keeps changing stops being compiled in.
    assert stats()["compiles"] <= 3


def test_a_buffer_that_changes_alone_is_state_and_costs_one_more_compile():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    ours = compiled(model, backend="cranelift")
    for call in range(100):
        if call % 20 == 0:
            model[1].running_mean += 1
        assert_close(ours(x), model(x))
    assert stats()["compiles"] == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_llama_generates_with_either_cache(cache):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": cache}

    def generate(ids):
        mask = torch.ones_like(ids)
        return model.generate(
            ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
        ).logits

    prompts = [torch.randint(3, 99, shape) for shape in [(2, 7), (1, 5)]]
    expected, model.forward = [*map(generate, prompts)], compiled(model.forward)
    # Dynamo cannot trace the static cache as one graph with this setting.
    with torch.fx.experimental._config.patch(backed_size_oblivious=cache == "dynamic"):
        assert_close([*map(generate, prompts)], expected, rtol=1e-4, atol=1e-5)
    assert stats()["fallbacks"] == 0, anyshape.torch.summary()


def test_each_instance_is_packed_once_and_freed_with_its_weights():
    models, x = [Block() for _ in range(4)], torch.randn(2, 5, 32)
    run, before = compiled(lambda model, x: model(x)), set(anyshape.torch.REPORT.models)
    for at in [0, 1, 2, 3] * 2:
        assert_close(run(models[at], x), models[at](x), rtol=1e-4, atol=1e-5)
    programs = weakref.WeakSet(set(anyshape.torch.REPORT.models) - before)
    assert (stats()["graphs"], stats()["compiles"]) == (1, 4)
    assert [len(it.inputs) for it in programs] == [1] * 4
    del models[1:]
    gc.collect()
    assert len(programs) == 1


def test_weights_from_inference_mode_have_no_version_and_are_not_packed():
    with torch.inference_mode():
        model, x = Block(), torch.randn(2, 5, 32)
        ours = compiled(model)
        for _ in range(2):
            assert_close(ours(x), model(x), rtol=1e-4, atol=1e-5)
            model.up.weight.mul_(2)
    assert stats()["compiles"] == 1


def test_threads_share_a_compiled_model():
    model, inputs = Block(), [torch.randn(2, length, 32) for length in range(5, 25)]
    ours = torch.no_grad()(compiled(model))
    ours(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(ours, inputs)], [*map(model, inputs)], rtol=1e-4, atol=1e-5)


def test_what_we_lack_runs_in_pytorch_and_the_summary_says_so():
    def function(x):
        y = torch.lgamma(x.exp().t()[1:])
        return torch.fft.rfft(y + x.shape[0]).abs().sum(0) * 2

    check(function, [torch.randn(4, 5)], [torch.randn(6, 3)], fallbacks=3)
    assert (
        "PyTorch: 1 of aten.lgamma.default: anyshape lacks the operator" in anyshape.torch.summary()
    )
    assert "torch.complex64" in anyshape.torch.summary()


def test_random_numbers_are_pytorchs_own():
    def function(x):
        return (x + torch.rand_like(x.sin())) * torch.randn(x.shape)

    x, results = torch.ones(3, 4), []
    for each in compiled(function), function:
        torch.manual_seed(1)
        results.append(each(x))
    assert_close(*results)


def test_a_call_that_needs_gradients_goes_to_pytorch_with_one_warning():
    anyshape.torch._backend._warn_of_gradients.cache_clear()
    model, x = Block(), torch.randn(2, 5, 32)
    other, ours = copy.deepcopy(model), compiled(model)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in ours, other:
            each(x).sum().backward()
            each(x[:1]).sum().backward()
    assert len([it for it in caught if "no gradients" in str(it.message)]) == 1
    assert_close(model.qkv.weight.grad, other.qkv.weight.grad)
    assert stats()["compiles"] == 0
    assert_close(ours(x), other(x), rtol=1e-4, atol=1e-5)
    assert stats()["compiles"] == 1


def test_options_are_ours():
    model, x = Block(), torch.randn(2, 5, 32)
    assert 1e-4 < (compiled(model, precision="bf16")(x) - model(x)).abs().max() < 0.1
    for options in {"max_autotune": True}, {"expose": "x"}:
        with pytest.raises(Exception, match=next(iter(options))):
            compiled(model, **options)(x)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.bfloat16, 4e-2), (torch.float16, 5e-3), (torch.float64, 1e-12)]
)
def test_other_floats(dtype, error):
    check(Block().to(dtype), [torch.randn(2, 5, 32, dtype=dtype)], rtol=error, atol=error)


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_the_fast_paths_of_pytorchs_transformer(is_norm_first):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=is_norm_first).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[3], [5]])
    check(layer, [x], [x, None, padding], [x, torch.ones(5, 5).triu(1).bool(), padding])
    check(layer.self_attn, [x, x, x], [x, x, x, padding])


def test_masked_and_grouped_attention():
    q, (k, v), mask = (
        torch.randn(2, 4, 5, 8),
        torch.randn(2, 2, 2, 7, 8),
        torch.rand(2, 1, 5, 7) > 0.5,
    )
    mask[0, 0, 1] = False
    biases = torch.randn(mask.shape).masked_fill(~mask, -torch.inf)
    check(
        lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True),
        [q, k, v, mask],
        [q, k, v, biases],
    )


def test_sizes_from_data_branches_and_arithmetic_on_sizes():
    def function(x, count):
        picked = x[x > 0]
        scaled = torch.cond(picked.sum() > 3, torch.sin, torch.cos, [x]) / x.shape[0] ** 0.5
        return picked * picked.shape[0], scaled + count, F.interpolate(x[None], scale_factor=1.5)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(function, [torch.randn(5, 7), 9], [-torch.rand(3, 4), -2])


def test_an_index_out_of_range_raises():
    embed = compiled(nn.Sequential(nn.Embedding(5, 3)))
    for index in 5, -1:
        with pytest.raises(anyshape.InputError, match="embedding.*out of range"):
            embed(torch.tensor([0, index]))


def exported_block():
    model, sizes = Block(), {"x": {0: Dim("batch", max=8), 1: Dim("seq", min=3, max=64)}}
    return model, export(model, (torch.randn(2, 5, 32),), dynamic_shapes=sizes)


def test_an_exported_program_becomes_an_artifact_with_its_ranges(tmp_path):
    model, program = exported_block()
    torch.export.save(program, tmp_path / "block.pt2")
    anyshape.compile(program, tmp_path / "block.anyshape")
    for source in program, tmp_path / "block.pt2", tmp_path / "block.anyshape":
        ours = anyshape.load(source)
        assert ours.inputs[0].shape == ("x_0", "x_1", 32)
        for x in torch.randn(1, 3, 32), torch.randn(8, 64, 32):
            assert_close(torch.from_numpy(ours(x)["output"]), model(x), rtol=1e-4, atol=1e-5)
        for x in torch.randn(9, 5, 32), torch.randn(2, 2, 32):
            with pytest.raises(anyshape.InputError, match="x_[01]"):
                ours(x)


def test_layers_get_the_fused_kernels():
    def kernels(program, x):
        return collections.Counter(
            it["operator"]
            for it in anyshape.profile(program, {program.graph_signature.user_inputs[0]: x})
        )

    expected = {"layer_norm": 1, "packed_matmul": 2, "attention": 1, "rms_norm": 1}
    assert kernels(exported_block()[1], torch.randn(2, 5, 32)) == expected
    layers = [
        it
        for size in (3, 1)
        for it in (nn.Conv2d(64, 64, size, padding="same"), nn.BatchNorm2d(64), nn.ReLU())
    ]
    x = torch.randn(2, 64, 14, 14)
    found = kernels(export(nn.Sequential(*layers).eval(), (x,)), x)
    assert found - collections.Counter(transpose=2) == {"winograd": 1, "packed_matmul": 1}


def test_a_classifier_computes_only_its_real_tokens():
    import transformers

    config = transformers.BertConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    model, mask = (
        transformers.BertForSequenceClassification(config).eval(),
        torch.arange(9) < torch.tensor([[3], [9]]),
    )
    inputs = {"input_ids": torch.randint(99, (2, 9)), "attention_mask": mask.long()}
    sizes = dict.fromkeys(inputs, {0: Dim("batch"), 1: Dim("seq", max=512)})
    program = export(model, (), inputs, dynamic_shapes=sizes)
    first = next(
        it for it in anyshape.profile(program, inputs) if it["operator"] == "packed_matmul"
    )
    assert first["flops"] < 2 * 18 * 32 * 96
    assert_close(torch.from_numpy(anyshape.load(program)(inputs)["logits"]), model(**inputs).logits)


def test_exported_names_derived_sizes_and_updated_buffers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(()))

        def forward(self, pairs, longer):
            self.total += pairs.sum()
            return {
                "sums": pairs.view(-1, 2).sum(1) + longer[1:],
                "rest": [longer * 2, torch.rand(3)],
            }

    n = Dim("n", max=100)
    ours = anyshape.load(
        export(Model(), (torch.ones(6), torch.ones(4)), dynamic_shapes=[{0: 2 * n}, {0: n + 1}])
    )
    results = ours(total=torch.tensor(1.0), pairs=torch.ones(10), longer=torch.ones(6))
    assert [*results] == ["total.updated", "sums", "rest.0", "rest.1"]
    assert (results["total.updated"], results["sums"].tolist()) == (11, [3] * 5)
    with pytest.raises(anyshape.InputError):
        ours(total=torch.tensor(1.0), pairs=torch.ones(10), longer=torch.ones(5))


def test_exports_that_cannot_be_loaded_say_why(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return x.lgamma()

    with pytest.raises(anyshape.UnsupportedError, match="aten.lgamma"):
        anyshape.load(export(Model(), (torch.ones(2),)))
    path = tmp_path / "damaged.pt2"
    path.write_bytes(b"no archive")
    with pytest.raises(anyshape.FileError, match="damaged.pt2"):
        anyshape.load(path)
    with pytest.raises(anyshape.FileError, match="only an ONNX model"):
        anyshape.load(path, onnx_only=True)
    with pytest.raises(anyshape.FileError, match="if you trust it"):
        anyshape.compile(path, tmp_path / "damaged.anyshape")


def test_a_kernel_is_a_custom_operator():
    example = runpy.run_path(str(ROOT / "examples/scan_kernel.py"))
    scan = anyshape.torch.custom_op("tests::scan", example["selective_scan"])

    class Model(nn.Module):
        def forward(self, x, *rest):
            y, last = scan(x.tanh(), *rest)
            return y + 1, last

    calls = [
        [*map(torch.from_numpy, example["sample"](*shape))] for shape in [(2, 5, 19), (3, 9, 40)]
    ]
    torch.library.opcheck(scan, tuple(calls[0]))
    check(Model(), *calls)
    expected = example["reference"](
        calls[0][0].tanh().numpy(), *(it.numpy() for it in calls[0][1:])
    )
    ours = anyshape.load(export(Model(), tuple(calls[0])))(*calls[0])
    assert_close([ours["output.0"] - 1, ours["output.1"]], [*expected], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "distilgpt2", "t5", "whisper_encoder", "vit", "resnet50"])
def test_real_models_match_eager_mode_at_five_shapes(name, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    case = importlib.import_module("bench.torch_models").CASES[name]()
    expected, compiles = [*map(case.call, case.shapes)], []
    case.compile(anyshape.torch.backend)
    for shape, theirs in zip(case.shapes, expected, strict=True):
        assert (case.call(shape) - theirs).abs().max() < 1e-4 * theirs.abs().max()
        compiles.append(stats()["programs"])
    assert stats()["fallbacks"] == 0, anyshape.torch.summary()
    assert len(compiles) == 5 and 0 < compiles[1] == compiles[-1]
