//! Operators that users register: as expressions, in this process, and in libraries.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyshape::DType::{F32, F64, I64};
use anyshape::plugin::{Call, Operator};
use anyshape::{Expr, Graph, Model, Operators, Options, Tensor};
use anyshape_onnx::write::{Attribute, Writer};
use anyshape_tests::{backends, call, difference, seeded, simulator};
use tempfile::TempDir;

use crate::cli::{printed, refusal};

const PLUGIN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../plugin");

fn random(shape: &[usize]) -> Tensor {
    seeded(F32, shape, &mut fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64))
}

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

/// `-operator(-x)`, so that compiled code is on both sides of the node `custom`.
fn model(operator: &str, shape: &str, attributes: &[(&str, Attribute)]) -> Vec<u8> {
    let start = Writer::new(17).input("x", F32, shape).op("Neg", "x", "negated");
    start
        .node(operator, "negated", "custom", attributes)
        .op("Neg", "custom", "y")
        .output("y")
        .bytes()
}

fn with(operators: &Operators) -> Options {
    Options::new().operators(operators.clone())
}

fn loaded(path: impl AsRef<Path>) -> Operators {
    let mut operators = Operators::new();
    operators.load(path).unwrap();
    operators
}

fn native(signature: &str, run: fn(&Call) -> anyshape::plugin::Result<()>) -> Operators {
    let mut operators = Operators::new();
    operators.add(Operator::new("test.Op", signature, run)).unwrap();
    operators
}

#[track_caller]
fn assert_says<T>(result: anyshape::Result<T>, parts: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

/// What a command that must succeed prints.
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}\n{stdout}\n{stderr}");
    stdout
}

fn compile_c(source: &Path, folder: &TempDir) -> PathBuf {
    let library = folder.path().join(source.file_name().unwrap()).with_extension("so");
    let flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-lm", "-I"];
    // Under an emulator, this names a cross compiler.
    let compiler = std::env::var("ANYSHAPE_CC").unwrap_or("cc".into());
    succeed(
        Command::new(compiler)
            .arg(source)
            .args(flags)
            .arg(format!("{PLUGIN}/include"))
            .arg("-o")
            .arg(&library),
    );
    library
}

#[test]
fn both_templates_build_test_package_and_run() {
    for language in ["rust", "c"] {
        let temporary = TempDir::new().unwrap();
        printed(temporary.path(), &format!("new-op moving-mean --lang {language}"));
        assert!(refusal(temporary.path(), "new-op moving-mean").contains("exists"));
        let folder = temporary.path().join("moving-mean");
        let command = concat!("ANYSHAPE=", env!("CARGO_BIN_EXE_anyshape-under-test"));
        let made = succeed(
            Command::new("make").args(["test", "run", "package", command]).current_dir(&folder),
        );
        assert!(
            made.contains("element") && made.contains("[4.0, 2.0, 2.0, 1.0, 1.0, 1.0]"),
            "{made}"
        );

        // The library that is run is the one that the wheel installs and names.
        let wheel = folder.join("dist").read_dir().unwrap().next().unwrap().unwrap().path();
        let python = || Command::new("python3");
        succeed(
            python()
                .args(["-m", "pip", "install", "--target", "site"])
                .arg(wheel)
                .current_dir(&folder),
        );
        let find = "from importlib.metadata import entry_points as all_in\n\
                    print(all_in(group='anyshape.operators')['moving_mean'].load()(), end='')";
        let library = succeed(python().args(["-c", find]).env("PYTHONPATH", folder.join("site")));

        let onnx =
            |alpha: f64| model("com.example.MovingMean", "rows, n", &[("alpha", alpha.into())]);
        std::fs::write(folder.join("m.onnx"), onnx(0.25)).unwrap();
        printed(&folder, &format!("compile m.onnx -o m.anyshape --ops {library}"));
        printed(&folder, &format!("verify m.onnx --at rows=3,n=5 --ops {library}"));
        printed(
            &folder,
            &format!("explain m.onnx --at rows=3,n=5 --profile --svg m.svg --ops {library}"),
        );
        printed(&folder, "run m.anyshape --at rows=3,n=5 --ops libmoving_mean.so");
        assert!(printed(&folder, "check m.anyshape").contains("com.example.MovingMean"));
        assert!(
            refusal(&folder, "run m.anyshape --at rows=3,n=5").contains("`com.example.MovingMean`")
        );

        let jit = with(&loaded(&library)).load(folder.join("m.onnx")).unwrap();
        let mut natives = anyshape_runtime::Operators::new();
        natives.load(&library).unwrap();
        let stored = anyshape_runtime::Options::new()
            .operators(natives)
            .load(folder.join("m.anyshape"))
            .unwrap();
        for [rows, n] in [[1, 1], [3, 0], [7, 33], [200, 50]] {
            let x = random(&[rows, n]);
            let means = floats(&x).chunks(n.max(1)).flat_map(|row| {
                (0..n).map(|end| row[..=end].iter().fold(row[0], |mean, x| 0.75 * mean + 0.25 * x))
            });
            let expected = [Tensor::new(&[rows, n], &means.collect::<Vec<_>>()).unwrap()];
            for model in [&*jit, &stored] {
                assert_eq!(
                    difference(&[model.run([("x", x.clone())]).unwrap()["y"].clone()], &expected),
                    None
                );
            }
        }
        let unfit = with(&loaded(&library)).load_bytes(&onnx(2.0)).unwrap();
        assert_says(call(&unfit, &[random(&[1, 1])]), &["node `custom`", "between 0 and 1"]);
    }
}

#[test]
fn the_eigendecomposition_example() {
    let flags = ["build", "--workspace", "--example", "eigh", "--message-format", "json"];
    let messages = succeed(Command::new(env!("CARGO")).args(flags).current_dir(PLUGIN));
    let library = messages.split('"').find(|text| text.ends_with("libeigh.so")).unwrap();
    let g = Graph::new();
    let x = g.input("x", F32, ("b", "n", "n"));
    let symmetric = &x + x.swapaxes(1, 2);
    let [values, vectors] = g.call(&loaded(library), "com.example.Eigh", [symmetric.tril(0)], []);
    assert_eq!(values.to_string(), "f32[b, n]");
    let outputs = [
        ("product", g.einsum("bik,bk,bjk->bij", [&vectors, &values, &vectors])),
        ("gram", vectors.swapaxes(1, 2).matmul(&vectors)),
        ("in_order", values.clone()),
        ("symmetric", symmetric),
        ("identity", g.eye(x.dim(1), F32).broadcast_to(x.shape())),
        ("sorted", values.sort(1)),
    ];
    let model = g.compile(outputs).unwrap();
    assert_says(call(&model, &[Tensor::new(&[1, 1, 1], &[f32::NAN]).unwrap()]), &["not finite"]);
    for [b, n] in [[1, 1], [0, 3], [2, 0], [5, 4], [3, 40]] {
        let given = call(&model, &[random(&[b, n, n])]).unwrap();
        assert_eq!(difference(&given[..3], &given[3..]), None);
    }
}

#[test]
fn the_gamma_example() {
    let folder = TempDir::new().unwrap();
    let operators = loaded(compile_c(&Path::new(PLUGIN).join("examples/gamma.c"), &folder));
    let g = Graph::new();
    let attributes = [("scale", 2.0.into()), ("seed", 7.into())];
    let [y] = g.call(&operators, "com.example.Gamma", [g.input("x", F32, ["n"])], attributes);
    let outputs = [("mean", y.mean(..)), ("variance", y.var(.., 0)), ("y", y)];
    let [one, all] =
        [1, 0].map(|n| g.compile_with(outputs.clone(), &Options::new().threads(n)).unwrap());
    for shape in [0.3, 1.0, 9.5] {
        let x = [vector(&vec![shape; 400_000])];
        let given = call(&all, &x).unwrap();
        assert!(given == call(&one, &x).unwrap());
        let [mean, variance] = [0, 1].map(|output| floats(&given[output])[0]);
        assert!((mean / (2.0 * shape) - 1.0).abs() < 0.015, "{mean} at {shape}");
        assert!((variance / (4.0 * shape) - 1.0).abs() < 0.04, "{variance} at {shape}");
    }
    assert_says(call(&all, &[vector(&[1.0, 0.0])]), &["com.example.Gamma", "must be positive"]);
    assert_ne!(call(&all, &[vector(&[1.0])]).unwrap(), call(&all, &[vector(&[1.0])]).unwrap());
}

#[test]
fn a_library_stays_loaded_for_as_long_as_a_model_uses_it() {
    let folder = TempDir::new().unwrap();
    let library = compile_c(&Path::new(PLUGIN).join("examples/gamma.c"), &folder);
    let is_mapped =
        || std::fs::read_to_string("/proc/self/maps").unwrap().contains(library.to_str().unwrap());
    let bytes =
        Writer::new(17).input("x", F32, "n").op("com.example.Gamma", "x", "y").output("y").bytes();
    let model = with(&loaded(&library)).load_bytes(&bytes).unwrap();
    assert!(is_mapped() && floats(&call(&model, &[vector(&[3.0])]).unwrap()[0])[0] > 0.0);
    drop(model);
    assert!(!is_mapped());
}

#[test]
fn libraries_that_cannot_be_used_say_why() {
    let folder = TempDir::new().unwrap();
    let entry = |body: &str| {
        format!("#include \"anyshape_op.h\"
            int run(const anyshape_op_host *h, anyshape_op_call *c, void *s) {{ return h && c && !s; }}
            uint32_t anyshape_op_register(const anyshape_op_host *host, anyshape_op_registry *to) {{
                anyshape_op op = {{.name = \"test.Op\", .signature = \"f32[n] -> f32[n]\", .run = run}};
                (void)host, (void)to, (void)op; {body} return ANYSHAPE_OP_VERSION; }}")
    };
    let cases = [
        ("int other;".to_owned(), "no entry point `anyshape_op_register`"),
        ("void RegisterCustomOps(void) {}".to_owned(), "ONNX Runtime's plugin interface"),
        (entry("return 99;"), "version 99 of the operator interface"),
        (entry(""), "registers no operator"),
        (entry("host->refuse(to, \"no licence\");"), "no licence"),
        (entry("host->add(to, &op), host->add(to, &op);"), "`test.Op` is registered twice"),
        (entry("op.run = 0, host->add(to, &op);"), "no function to run"),
        (entry("op.signature = 0, host->add(to, &op);"), "either a signature or a shape function"),
        (entry("op.signature = \"f32[n] => f32[n]\", host->add(to, &op);"), "expected `->`"),
        (entry("op.name = \"Relu\", host->add(to, &op);"), "built in"),
    ];
    let mut operators = Operators::new();
    for (number, (code, cause)) in cases.iter().enumerate() {
        let source = folder.path().join(format!("{number}.c"));
        std::fs::write(&source, code).unwrap();
        assert_says(operators.load(compile_c(&source, &folder)), &[cause]);
    }
    assert_says(operators.load(folder.path().join("missing.so")), &["missing.so", "No such file"]);
    assert_says(operators.load(folder.path().join("0.c")), &["cannot load operators", "0.c"]);
    assert_eq!(operators.names().count(), 0);
}

#[test]
fn a_signature_must_fit_its_node() {
    let cases = [
        ("f32[b, n, n] -> f32[b]", "does not fit input 0, which is f32[n, 3]"),
        ("f64[a, b] -> f64[a]", "does not fit input 0"),
        ("f32[..., 4] -> f32[...]", "does not fit input 0"),
        ("T[...], T[...] -> T[...]", "has 2 inputs, not 1"),
        ("f32[a, b] -> f32[b - 4]", "cannot be negative"),
    ];
    for (signature, cause) in cases {
        let result =
            with(&native(signature, |_| Ok(()))).load_bytes(&model("test.Op", "n, 3", &[]));
        assert_says(result, &["node `custom`", signature, cause]);
    }
    let square = native("f32[n, n] -> f32[]", |call| call.output::<f32>(0).map(drop));
    let guarded = with(&square).load_bytes(&model("test.Op", "n, 3", &[])).unwrap();
    assert!(call(&guarded, &[random(&[3, 3])]).is_ok());
    assert_says(call(&guarded, &[random(&[2, 3])]), &["must be 3", "`custom`"]);

    let folder = TempDir::new().unwrap();
    let artifact = folder.path().join("m.anyshape");
    guarded.save(&artifact).unwrap();
    assert_says(Model::load(&artifact), &["node `custom` needs the native operator `test.Op`"]);
    let changed = native("f32[n, n] -> f32[n]", |_| Ok(()));
    assert_says(
        with(&changed).load(&artifact),
        &["`f32[n, n] -> f32[]`, not `f32[n, n] -> f32[n]`"],
    );
}

#[test]
fn a_failure_or_a_panic_fails_only_that_call() {
    let operators = native("f32[n] -> f32[count]", |call| {
        let n = call.input::<f32>(0)?.len();
        match n {
            0 => return Err("it is empty".into()),
            1 => panic!("only {n}"),
            2 => {
                call.parallel(0..100, |item| if item == 77 { panic!("in a task") } else { Ok(()) })?
            }
            3 => return Ok(()),
            4 => _ = call.output::<f32>(0)?,
            5 => _ = call.input::<i32>(0)?,
            6 => _ = call.scratch::<f64>(usize::MAX)?,
            7 => call.set_size("n", 1)?,
            _ => {}
        }
        call.set_size("count", if n == 8 { 1 << 60 } else { 2 })?;
        call.output::<f32>(0)?[1] = n as f32;
        if n == 9 { call.output::<f32>(0).map(drop) } else { Ok(()) }
    });
    let model = with(&operators).load_bytes(&model("test.Op", "n", &[])).unwrap();
    let causes = [
        "it is empty",
        "it panicked: only 1",
        "it panicked: in a task",
        "did not write output 0",
        "before it set `count`",
        "input 0 holds f32, not i32",
        "out of memory",
        "`n` is not a size",
        "out of memory",
        "output 0 twice",
    ];
    for (n, cause) in causes.into_iter().enumerate() {
        assert_says(call(&model, &[random(&[n])]), &["node `custom` failed: test.Op: ", cause]);
        assert_eq!(floats(&call(&model, &[random(&[10])]).unwrap()[0]), [0.0, -10.0]);
    }
}

#[test]
fn a_shape_function_sees_attributes_and_works_in_a_loop() {
    let signature = |node: &anyshape::plugin::Node| {
        assert_eq!(node.attribute_names().collect::<Vec<_>>(), ["mode", "times"]);
        let times =
            node.int("times")?.filter(|&times| times > 0).ok_or("`times` must be positive")?;
        Ok(format!("{0}[n] -> {0}[{times}*n]", node.dtype(0)?))
    };
    let tile = |call: &Call| {
        let (x, mut y) = (call.input_bytes(0)?, call.output_bytes(0)?);
        assert_eq!(call.text("mode")?, Some("whole"));
        let copy = call.scratch::<u8>(x.len())?;
        copy.copy_from_slice(&x);
        y.chunks_mut(x.len().max(1)).for_each(|part| part.copy_from_slice(copy));
        Ok(())
    };
    let mut operators = Operators::new();
    operators.add(Operator::with_shape_function("test.Tile", signature, tile)).unwrap();
    let onnx =
        |times: i64| model("test.Tile", "n", &[("times", times.into()), ("mode", "whole".into())]);
    let model = with(&operators).load_bytes(&onnx(3)).unwrap();
    assert_eq!(model.outputs()[0].to_string(), "y: f32[3*n]");
    assert_eq!(floats(&call(&model, &[vector(&[1.0, 2.0])]).unwrap()[0]), [1.0, 2.0].repeat(3));
    assert_says(with(&operators).load_bytes(&onnx(0)), &["node `custom`", "must be positive"]);

    let g = Graph::new();
    let double =
        |x| g.call(&operators, "test.Tile", [x], [("times", 2.into()), ("mode", "whole".into())]);
    let x = [g.input("x", I64, ["n"])];
    let [y] = g.while_loop(x, |[x]| g.constant(x.size().lt(5)), |[x]| double(x + 1));
    let text = g.to_text([("y", y.clone())]).unwrap();
    let on_gpu = g.compile_with([("y", y.clone())], &simulator());
    for model in [g.compile([("y", y)]), with(&operators).load_bytes(text.as_bytes()), on_gpu] {
        let given = call(&model.unwrap(), &[Tensor::new(&[2], &[0i64, 10]).unwrap()]).unwrap();
        assert_eq!(given[0].as_slice::<i64>().unwrap(), [2, 12].repeat(4));
    }
}

/// Each element less `weight` times the mean of the `width` before it on the last axis, with zeros outside.
fn detrend(node: &anyshape::Node) -> anyshape::Value {
    let [x] = node.inputs();
    let (weight, width) = (node.float("weight").unwrap_or(1.0), node.int("width").unwrap_or(2));
    node.graph().compute(x.shape(), |i| {
        let (last, rest) = i.split_last().expect("an axis");
        let before =
            |k: &anyshape::Dim| last.gt(k).select(x.at([rest, &[last - k - 1]].concat()), 0);
        x.at(i) - Expr::sum(width, before) * weight / width
    })
}

#[test]
fn an_operator_may_take_any_number_of_inputs() {
    let mut operators = Operators::new();
    let total = |node: &anyshape::Node| {
        let (first, rest) = node.all_inputs().split_first().expect("an input");
        rest.iter().fold(first.clone(), |sum, x| sum + x)
    };
    operators.define("test.Total", total).unwrap();
    let g = Graph::new();
    let x = g.input("x", F32, ["n"]);
    let [y] = g.call(&operators, "test.Total", [&x, &x, &x], []);
    let given = call(&g.compile([("y", y)]).unwrap(), &[vector(&[1.0, -2.0])]).unwrap();
    assert_eq!(floats(&given[0]), [3.0, -6.0]);
}

#[test]
fn expression_operators_from_rust_and_from_the_guides_file() {
    let folder = TempDir::new().unwrap();
    let guide = include_str!("../../../docs/custom-operators.md");
    let file = guide.split("```any\n").nth(1).unwrap().split("```").next().unwrap();
    std::fs::write(folder.path().join("ops.any"), file).unwrap();
    let (name, mut from_rust) = ("com.example.Detrend", Operators::new());
    from_rust.define(name, detrend).unwrap();
    assert_says(from_rust.load(folder.path().join("ops.any")), &["registered twice"]);
    let attributes = [("weight", 0.5.into()), ("width", 3.into())];
    for operators in [from_rust, loaded(folder.path().join("ops.any"))] {
        let load = |shape, attributes| with(&operators).load_bytes(&model(name, shape, attributes));
        let artifact = folder.path().join("m.anyshape");
        load("a, b, n", &attributes).unwrap().save(&artifact).unwrap();
        let compiled = |options: Options| {
            options.operators(operators.clone()).load_bytes(&model(name, "a, b, n", &attributes))
        };
        for model in backends()
            .into_iter()
            .chain([simulator()])
            .map(compiled)
            .chain([Model::load(&artifact)])
        {
            for shape in [[1, 1, 1], [2, 0, 3], [2, 3, 21]] {
                let x = random(&shape);
                let element = |at: usize| {
                    let before = &floats(&x)[at - (at % shape[2]).min(3)..at];
                    (floats(&x)[at] - before.iter().sum::<f32>() / 6.0).into()
                };
                let expected = Tensor::from_fn(F32, &shape, element).unwrap();
                assert_eq!(
                    difference(&call(model.as_ref().unwrap(), &[x]).unwrap(), &[expected]),
                    None
                );
            }
        }
        let defaults = call(&load("n", &[]).unwrap(), &[vector(&[2.0, 4.0, 8.0])]).unwrap();
        assert_eq!(floats(&defaults[0]), [2.0, 3.0, 5.0]);
        let fraction = [("width", 1.5.into())];
        assert_says(load("n", &fraction), &["node `custom`", "the attribute `width`"]);
        assert_says(load("", &[]), &["node `custom`"]);

        let g = Graph::new();
        let [y] = g.call(&operators, name, [g.input("x", F64, (2, "n"))], []);
        assert_eq!(y.to_string(), "f64[2, n]");
        let [_] = g.call(&operators, name, [&y, &y], []);
        assert_says(g.compile([("y", y)]), &["custom.rs:", "it has 1 inputs, not 2"]);
    }
    let typo = with(&loaded(folder.path().join("ops.any"))).load_bytes(&model(
        name,
        "n",
        &[("wide", 1.into())],
    ));
    assert_says(typo, &["ops.any", "no attribute `wide`"]);
    assert!(refusal(folder.path(), "check ops.any").contains("give it to --ops"));
}

#[test]
fn the_cache_tells_definitions_apart() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("m.onnx"), model("test.Op", "300", &[])).unwrap();
    // A table this long is left out of a graph's outline.
    let run = |(function, seed)| {
        let text = format!(
            "anyshape 1\n operator \"test.Op\" {{\n %x: f32[300] = input x
            %table: f32[300] = random seed {seed} scale 1\n %y = {function} %x, %table\n output y = %y\n }}"
        );
        std::fs::write(folder.path().join("ops.any"), text).unwrap();
        let [cached, fresh] = ["ANYSHAPE_CACHE_DIR=cache", "--no-cache"]
            .map(|choice| printed(folder.path(), &format!("run m.onnx --ops ops.any {choice}")));
        assert_eq!(cached.lines().last(), fresh.lines().last());
        cached.starts_with("compiled")
    };
    assert_eq!(
        [("add", 1), ("mul", 1), ("add", 2), ("add", 1)].map(run),
        [true, true, true, false]
    );
}

#[test]
fn an_operator_joins_a_matmuls_epilogue() {
    let folder = TempDir::new().unwrap();
    let definition = include_str!("../../programs/operators.any");
    let (w, gains) = (random(&[8, 4]), random(&[4]));
    let bytes = Writer::new(17)
        .input("x", F32, "rows, 8")
        .constant("w", &w)
        .constant("gains", &gains)
        .op("MatMul", "x, w", "product")
        .node("com.example.Snake", "product, gains", "snake", &[("pitch", 0.5.into())])
        .output("snake");
    std::fs::write(folder.path().join("ops.any"), definition).unwrap();
    std::fs::write(folder.path().join("m.onnx"), bytes.bytes()).unwrap();
    let fused = printed(folder.path(), "dump m.onnx --ops ops.any --stage fused");
    assert_eq!(fused.matches("kernel ").count(), 1, "{fused}");
    insta::assert_snapshot!(fused);

    let model =
        with(&loaded(folder.path().join("ops.any"))).load(folder.path().join("m.onnx")).unwrap();
    for rows in [1, 14, 100] {
        let x = random(&[rows, 8]);
        let element = |at: usize| {
            let product: f32 =
                (0..8).map(|k| floats(&x)[at / 4 * 8 + k] * floats(&w)[k * 4 + at % 4]).sum();
            (product + floats(&gains)[at % 4] * (product * 0.5).sin()).into()
        };
        let expected = Tensor::from_fn(F32, &[rows, 4], element).unwrap();
        assert_eq!(difference(&call(&model, &[x]).unwrap(), &[expected]), None);
    }
}
