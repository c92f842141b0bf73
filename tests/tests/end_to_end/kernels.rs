//! Hand-written kernels, on every back end and in the interpreters.

use anyshape::DType::{F16, F32, I32, I64};
use anyshape::{Backend, Graph, Kernel, Model, Operators, Options, Target, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::{backends, call, cpu_backends, seeded, simulator, targets};

use crate::gpu::executed::on_emulator;
use crate::gpu::ptx_of;

const TUTORIAL: &str = include_str!("../../../examples/matmul_kernel.py");

/// A matmul with these functions of the tutorial.
fn tutorial(names: &[&str]) -> Kernel {
    let function = |name: &&str| {
        let rest = &TUTORIAL[TUTORIAL.find(&format!("def {name}(")).unwrap()..];
        rest[..rest.find("\n\n\n").unwrap() + 1].replace(": Any", "").replace(" -> None", "")
    };
    Kernel::new("f32[m, k], f32[k, n] -> f32[m, n]", &String::from_iter(names.iter().map(function)))
        .unwrap()
}

/// `kernel`, with `N` outputs, for inputs of the types and ranks of `samples`.
fn compile<const N: usize>(
    kernel: &Kernel,
    samples: &[Tensor],
    options: &Options,
) -> anyshape::Result<Model> {
    let g = Graph::new();
    let input = |(at, x): (usize, &Tensor)| {
        g.input(&format!("x{at}"), x.dtype(), vec![-1; x.shape().len()])
    };
    let outputs: [_; N] = g.launch(kernel, Vec::from_iter(samples.iter().enumerate().map(input)));
    g.compile_with((0..).zip(outputs).map(|(at, y)| (format!("y{at}"), y)), options)
}

/// Small integers, whose products and sums are exact in any order, and their product.
fn factors([m, k, n]: [usize; 3]) -> ([Tensor; 2], Tensor) {
    let random = &mut fastrand::Rng::with_seed(1);
    let [a, b] = [[m, k], [k, n]].map(|shape| seeded(I32, &shape, random));
    let sum = |at: usize| {
        (0..k).map(|p| a.get(at / n * k + p).to_f64() * b.get(p * n + at % n).to_f64()).sum::<f64>()
    };
    let product = Tensor::from_fn(F32, &[m, n], |at| (sum(at) + 0.0).into()).unwrap();
    ([a, b].map(|x| Tensor::from_fn(F32, x.shape(), |at| x.get(at)).unwrap()), product)
}

fn check_matmul(kernel: &Kernel, options: &Options, sizes: &[[usize; 3]]) -> Model {
    let model = compile::<1>(kernel, &factors([1; 3]).0, options).unwrap();
    for &sizes in sizes {
        let (inputs, product) = factors(sizes);
        assert_eq!(call(&model, &inputs).unwrap(), [product], "at {sizes:?} with {options:?}");
    }
    model
}

const EDGES: [[usize; 3]; 6] =
    [[0, 3, 4], [2, 0, 3], [1, 1, 1], [6, 16, 64], [7, 17, 65], [65, 5, 15]];

#[test]
fn the_tutorials_matmuls_are_right_on_every_target() {
    for name in ["naive", "vectorised", "tiled"] {
        let kernel = tutorial(&[name]);
        let all = if name == "tiled" { targets() } else { backends() };
        for options in all.into_iter().chain([simulator()]) {
            check_matmul(&kernel, &options, &[&EDGES[..], &[[390, 2, 3]]].concat());
        }
        let (inputs, product) = factors([7, 3, 65]);
        assert_eq!(kernel.interpret(&inputs).unwrap(), [product]);
    }
}

#[test]
fn the_gpu_matmul_passes_the_simulator_and_ptxas() {
    let ptx = ptx_of(&check_matmul(&tutorial(&["tiled", "matmul"]), &simulator(), &EDGES));
    assert!(ptx.contains("ld.shared") && ptx.contains("bar"), "{ptx}");
    let refusal =
        compile::<1>(&tutorial(&["matmul"]), &factors([1; 3]).0, &cpu_backends()[0]).unwrap_err();
    assert!(refusal.to_string().contains("runs only on a GPU"), "{refusal}");
}

#[test]
fn the_ptx_of_kernels_runs() {
    on_emulator(&[Target::CudaSm80], |options| {
        for name in ["tiled", "matmul"] {
            check_matmul(&tutorial(&[name]), &options, &[[7, 17, 65]]);
        }
    });
}

#[test]
fn the_prover_removes_every_bounds_check_of_the_tutorial() {
    for (name, options) in
        [("naive", &cpu_backends()[0]), ("tiled", &cpu_backends()[0]), ("matmul", &simulator())]
    {
        let model = check_matmul(&tutorial(&[name]), options, &[]);
        let steps = &model.artifact().unwrap().image.targets[0].procedure.steps;
        let [anyshape_program::Step::Launch(launch)] = &steps[..] else { panic!("{steps:?}") };
        assert_eq!(launch.variants[0].faults, [], "{name}");
    }
}

#[test]
fn a_kernel_is_stored_in_artifacts_and_text_and_serves_as_an_onnx_operator() {
    let (kernel, (inputs, product)) = (tutorial(&["tiled"]), factors([7, 5, 9]));
    let artifact = compile::<1>(&kernel, &inputs, &cpu_backends()[0]).unwrap().to_bytes().unwrap();

    let g = Graph::new();
    let [c] = g.launch(&kernel, [g.input("a", F32, ("m", 5)), g.input("b", F32, (5, "n"))]);
    let text = g.to_text([("c", c)]).unwrap();
    assert!(text.contains("def tiled(a, b, c)"), "{text}");

    let mut operators = Operators::new();
    operators.add_kernel("com.example.Tiled", kernel).unwrap();
    let onnx =
        Writer::new(21).opset("com.example", 1).input("a", F32, "m,k").input("b", F32, "k,n");
    let onnx = onnx.op("com.example.Tiled", "a,b", "c").op("Relu", "c", "y").output("y").bytes();
    let imported =
        Options::new().operators(operators).load_bytes(&onnx).unwrap().to_bytes().unwrap();

    for bytes in [artifact, text.into_bytes(), imported] {
        assert_eq!(
            call(&Model::from_bytes(&bytes).unwrap(), &inputs).unwrap(),
            std::slice::from_ref(&product)
        );
    }
}

/// A kernel whose tasks each run `body`, with `x` as its input, `y` as its output and `i` below their length `n`.
fn each(signature: &str, body: &str) -> anyshape::Result<Kernel> {
    let body = body.replace('\n', "\n        ");
    Kernel::new(
        signature,
        &format!("def f(x, y):\n    n = x.shape[0]\n    for i in tasks(n):\n        {body}"),
    )
}

/// What `kernel` gives in the interpreter, on both back ends and in the simulator.
fn everywhere(kernel: &Kernel, x: &Tensor) -> Vec<anyshape::Result<Vec<Tensor>>> {
    let inputs = std::slice::from_ref(x);
    let run = |options| call(&compile::<1>(kernel, inputs, &options)?, inputs);
    backends().into_iter().chain([simulator()]).map(run).chain([kernel.interpret(inputs)]).collect()
}

#[test]
fn statements_and_operators_mean_what_they_do_in_python() {
    let x = Tensor::new(&[5], &[-7i64, -1, 0, 2, 9]).unwrap();
    for (body, expected) in [
        ("y[i] = x[i] // 2 * 10 + x[i] % -3", [-41, -11, 0, 9, 40]),
        ("y[i] = (i - 3) // 2 - -2 ** 2 + (1 << 3 | 1)", [11, 12, 12, 13, 13]),
        ("y[i] = x[i - 1] if i > 0 and x[i - 1] < 1 else 5", [5, -7, -1, 0, 5]),
        ("y[i] = i64(-1 <= x[i] < 2 or not i < 4)", [0, 1, 1, 0, 1]),
        ("t = 0\nfor j in range(n - 1, i - 1, -2):\n t += x[j]\ny[i] = t", [2, 9, 9, 9, 9]),
        ("t = 0\nfor j in range(x[i]):\n t += j\ny[i] = t", [0, 0, 0, 1, 36]),
        ("a, b = 0, 1\nfor j in range(i + 2):\n a, b = b, a + b\ny[i] = a", [1, 2, 3, 5, 8]),
        (
            "t = 1\nif x[i] < 0:\n t = 2\nelif i == 3:\n t = 3\nelse:\n pass\ny[i] = t",
            [2, 2, 1, 3, 1],
        ),
        ("y[i] = reduce_sum(x[i : i + 4] * iota(4))", [5, 31, 20, 9, 0]),
        ("v = x[i : i + 2]\ny[i] = reduce_max(where(v < 0, -v, v)) + v[-1]", [6, 1, 4, 18, 9]),
        (
            "s = local(i64, n)\nfor j in range(n):\n s[j] = x[j] + i\ny[i] = s[n - 1 - i]",
            [9, 3, 2, 2, -3],
        ),
        ("y[i] = 0\nfor c in (repeat(2) * spatial(8)).on(i):\n y[i] += c", [8, 10, 12, 14, 16]),
        ("y[i] = i64(f64(x[i]) * (1 / 4 + 2 ** -2.0) * 2 ** 2)", [-14, -2, 0, 4, 18]),
        ("y[i] = i64(floor(exp(f32(x[i]) / 4) * 10))", [1, 7, 10, 16, 94]),
    ] {
        for result in everywhere(&each("i64[n] -> i64[n]", body).unwrap(), &x) {
            assert_eq!(result.unwrap()[0].as_slice::<i64>().unwrap(), expected, "{body}");
        }
    }
}

#[test]
fn halves_are_widened_and_outputs_may_be_empty_or_unused() {
    let source = "def f(x, none, y, count):\n for i in tasks(x.shape[0]):\n  y[i] = x[i] * 1024 / 2048\n  count[i] = i";
    let kernel = Kernel::new("T[n] -> f32[0], T[n], i64[n]", source).unwrap();
    let halves =
        |factor: f64| Tensor::from_fn(F16, &[3], |at| (factor * at as f64).into()).unwrap();
    for options in backends() {
        let g = Graph::new();
        let [_, y, _] = g.launch(&kernel, [g.input("x", F16, ["n"])]);
        assert_eq!(
            call(&g.compile_with([("y", y)], &options).unwrap(), &[halves(100.0)]).unwrap(),
            [halves(50.0)]
        );
    }
}

#[test]
fn a_bad_index_or_divisor_fails_the_call_and_names_its_line() {
    let x = Tensor::new(&[3], &[1i64, 0, 3]).unwrap();
    for (body, problem) in [
        ("y[i] = x[i + 1]", "index 3 is out of range for an axis of size 3"),
        ("y[x[i] * 1000000] = 1", "000000 is out of range"),
        ("y[i] = reduce_sum(x[i - 1 : i + 1])", "index -1 is out of range"),
        ("y[i] = 6 // x[i]", "division by zero"),
        ("y[i] = spatial(2).on(i)[0]", "index 2 is out of range"),
    ] {
        for result in everywhere(&each("i64[n] -> i64[n]", body).unwrap(), &x) {
            let error = result.unwrap_err().to_string();
            assert!(error.contains("f, line 4") && error.contains(problem), "{body}: {error}");
        }
    }
}

#[test]
fn the_interpreters_find_races_and_unwritten_memory() {
    let x = [Tensor::new(&[3], &[1i64, 2, 3]).unwrap()];
    for (body, element) in [
        ("if i != 1:\n y[i] = 1", "[1]"),
        ("y[i] = 0\ny[0] = x[i]", "[0]"),
        ("y[i] = local(i64, 1)[0]", "[0]"),
    ] {
        let error = each("i64[n] -> i64[n]", body).unwrap().interpret(&x).unwrap_err().to_string();
        assert!(error.contains(&format!("element {element} of output 0")), "{body}: {error}");
    }
    let reversed = |barrier: &str| {
        let source = "def f(x, y):\n for _ in blocks(1, threads=64):\n  t, s = thread(), shared(i64, 64)\n  s[t] = t\n  ?\n  y[t] = s[63 - t]";
        let kernel = Kernel::new("i64[n] -> i64[64]", &source.replace('?', barrier)).unwrap();
        call(&compile::<1>(&kernel, &x, &simulator()).unwrap(), &x)
    };
    assert_eq!(reversed("barrier()").unwrap()[0].as_slice::<i64>().unwrap()[..2], [63, 62]);
    assert!(reversed("pass").is_err());
}

#[test]
fn mistakes_are_reported_with_their_line() {
    let x = [Tensor::from_fn(I64, &[1], |_| 0i64.into()).unwrap()];
    let deep = format!("y[i] = {}1{}", "(".repeat(999), ")".repeat(999));
    let long = format!("y[i] = 1{}", " + 1".repeat(9999));
    for (body, problem) in [
        ("y[i] = 0.5", "expected a value of i64, found 0.5"),
        ("y[i] = x[i] + f32(1)", "expected a value of"),
        ("y[i] = x[i : i + 4]", "expected a value of i64, found a value of i64x4"),
        ("y[i] = x[i : i + 3]", "1, 2, 4, 8 or 16 lanes"),
        ("y[i] = x[i, 0]", "1 axes, and not 2"),
        ("x[i] = 0", "an input cannot be written"),
        ("y[i] = z", "`z` is not defined"),
        ("y[i] = registers(i64, 2)[x[i]]", "must be constant"),
        ("y[i] = local(i64, i)[0]", "a size that follows from the shapes"),
        ("barrier()", "within a loop over `blocks`"),
        ("y[i] = exp(x[i])", "not defined for"),
        ("y[i] = foo(1)", "there is no function `foo`"),
        ("while i < 1:\n pass", "found `while`"),
        ("y[i] = 1 ? 2", "unexpected '?'"),
        ("y[i] = 99999999999999999999", "fits 64 bits"),
        ("for j in range(0, n, 0):\n pass", "a constant step"),
        ("for j in unroll(n):\n pass", "a constant from 0"),
        ("m = spatial(1024) * spatial(1024)", "at most 1024 workers"),
        (&deep, "nested over"),
        (&long, "nested over"),
    ] {
        let options = Options::new().backend(Backend::Cranelift);
        let error = each("i64[n] -> i64[n]", body)
            .and_then(|it| compile::<1>(&it, &x, &options))
            .unwrap_err()
            .to_string();
        assert!(error.contains("line 4: ") && error.contains(problem), "{body:.50}: {error}");
    }
    let error = |signature, body| {
        compile::<1>(&each(signature, body).unwrap(), &x, &Options::new()).unwrap_err().to_string()
    };
    assert!(error("i64[n] -> i64[count]", "pass").contains("must follow from those of the inputs"));
    assert!(error("f32[n] -> f32[n]", "pass").contains("does not fit input 0"));
    assert!(
        error("i64[n] -> i64[n]", "for a in unroll(999):\n for b in unroll(999):\n  pass")
            .contains("too long")
    );
}
