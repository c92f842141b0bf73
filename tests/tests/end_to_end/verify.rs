//! `verify` against each reference, and the commands that look inside a model. The Python tests
//! compare with ONNX Runtime.

use std::fs;
use std::path::Path;

use anyshape::DType::F32;
use anyshape::Tensor;
use anyshape_onnx::write::Writer;
use anyshape_onnx::{OnnxFile, read_tensor, write_tensor};
use serde_json::{Value, json};

use crate::cli::{anyshape, folder, printed, refusal};

/// Four layers of a matmul and a ReLU. `change` is added to one weight of the third.
fn layers(change: f32) -> Vec<u8> {
    let mut model = Writer::new(17).input("h0", F32, "n, 8");
    for layer in 0..4 {
        let mut weights: Vec<f32> =
            (0..64).map(|n| ((n * 7 + layer) % 11) as f32 / 11.0 - 0.3).collect();
        weights[5] += if layer == 2 { change } else { 0.0 };
        model = model
            .constant(&format!("w{layer}"), &Tensor::new(&[8, 8], &weights).unwrap())
            .op("MatMul", &format!("h{layer}, w{layer}"), &format!("product{layer}"))
            .op("Relu", &format!("product{layer}"), &format!("h{}", layer + 1));
    }
    model.output("h4").bytes()
}

fn store(folder: &Path, file: &str, name: &str, values: &[f32]) {
    let (path, tensor) = (folder.join(file), Tensor::new(&[values.len() / 3, 3], values).unwrap());
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, write_tensor(name, &tensor)).unwrap();
}

#[test]
fn an_artifact_is_compared_with_stored_outputs() {
    let folder = folder();
    let folder = folder.path();
    printed(folder, "compile negate.onnx -o m.anyshape");
    assert!(refusal(folder, "verify m.anyshape --inputs in").contains("--expected"));
    assert!(
        refusal(folder, "verify m.anyshape --inputs in --against interpreter").contains("artifact")
    );
    store(folder, "test_data_set_0/input_0.pb", "", &[1.0, 2.0, 4.0]);
    store(folder, "test_data_set_0/output_0.pb", "", &[-1.0, -2.0, -4.0]);
    assert!(printed(folder, "verify m.anyshape").ends_with("agrees with the expected outputs\n"));

    store(folder, "test_data_set_0/output_0.pb", "y", &[-1.25, -2.0, -4.5]);
    assert!(refusal(folder, "verify negate.onnx").contains("1e-4 is allowed"));
    printed(folder, "verify negate.onnx --against interpreter");
    let report: Value =
        serde_json::from_str(&anyshape(folder, "verify m.anyshape --json").stdout).unwrap();
    let found = &report["calls"][0]["outputs"][0];
    assert_eq!(
        found["absolute"],
        json!({ "error": 0.5, "at": [0, 2], "actual": -4.0, "expected": -4.5 })
    );
    assert_eq!((&found["relative"]["at"], &report["passed"]), (&json!([0, 0]), &json!(false)));

    store(folder, "other/output_0.pb", "z", &[0.0; 3]);
    store(folder, "other/output_1.pb", "y", &[0.0; 3]);
    for (flags, why) in [
        ("--expected other", "`z` is expected"),
        ("--expected in", "holds no outputs"),
        ("--expected x.npy", "f32[1, 3] in place of f32[2, 3]"),
        ("--expected x.npy --expected x.npy", "2 calls, and there are 1"),
        ("--reduce bug.onnx --against negate.onnx", "can be reduced"),
    ] {
        let said = refusal(folder, &format!("verify m.anyshape {flags}"));
        assert!(said.contains(why), "{said}");
    }
}

#[test]
fn each_threshold_decides_the_exit_status() {
    let folder = folder();
    store(folder.path(), "call/input_0.pb", "x", &[-1.0, -2.0, -3.0, -1.0, -2.0, -3.0]);
    store(folder.path(), "call/output_0.pb", "y", &[1.0, 2.0, 3.0, 1.0, 4.0, 3.0]);
    for (flag, met, missed) in [
        ("tolerance", 0.5, 0.49),
        ("max-l2-error", 0.32, 0.31),
        ("max-abs-error", 2.0, 1.9),
        ("max-rel-error", 0.5, 0.49),
        ("min-cosine", 0.95, 0.96),
        ("min-top1", 0.5, 0.51),
        ("max-kl", 0.25, 0.2),
    ] {
        printed(folder.path(), &format!("verify negate.onnx --inputs call --{flag} {met}"));
        let said =
            refusal(folder.path(), &format!("verify negate.onnx --inputs call --{flag} {missed}"));
        assert!(said.contains("not verified"), "{said}");
    }
    let said = printed(folder.path(), "verify negate.onnx --inputs call --min-top5 1");
    assert!(said.contains("y, over 2 rows: top-1 0.5000, top-5 1.0000"), "{said}");
}

#[test]
fn a_changed_weight_is_traced_to_its_layer() {
    let folder = folder();
    let folder = folder.path();
    fs::write(folder.join("old.onnx"), layers(0.0)).unwrap();
    fs::write(folder.join("new.onnx"), layers(0.5)).unwrap();
    let said = refusal(folder, "verify new.onnx --against old.onnx --at n=5");
    assert!(said.contains("first differs at node `product2` (MatMul)"), "{said}");
    printed(folder, "compile old.onnx");
    printed(folder, "verify old.anyshape --against old.onnx --at h0=5,8");
    refusal(folder, "verify new.onnx --against old.anyshape --at n=5");
}

#[test]
fn a_difference_is_reduced_to_its_node() {
    let folder = folder();
    let folder = folder.path();
    // The interpreter sums in f64, and so keeps the ones that f32 loses by adding them to 1e8 first.
    let model = Writer::new(17)
        .input("x", F32, "n, 1")
        .constant("terms", &Tensor::new(&[3], &[1e8f32, -1e8, 1.0]).unwrap())
        .ints("axes", &[1])
        .op("Abs", "x", "size")
        .op("Mul", "size, terms", "products")
        .op("ReduceSum", "products, axes", "total")
        .op("Tanh", "total", "y")
        .op("Neg", "x", "other");
    fs::write(folder.join("m.onnx"), model.output("other, y").bytes()).unwrap();
    assert!(
        refusal(folder, "verify m.onnx --at n=20 --reduce m.onnx").contains("the model itself")
    );
    let said = refusal(folder, "verify m.onnx --at n=20 --reduce bug.onnx");
    assert!(said.contains("at node `total` (ReduceSum)"), "{said}");
    let nodes = OnnxFile::open(folder.join("bug.onnx")).unwrap().nodes().unwrap();
    assert_eq!(Vec::from_iter(nodes.iter().map(|node| &node.name)), ["total"], "{said}");
    assert!(refusal(folder, "verify bug.onnx --inputs bug.data").contains("the expected outputs"));
}

#[test]
fn the_node_that_overflows_is_named() {
    let folder = folder();
    let folder = folder.path();
    let model = |factor: f32| {
        let model = Writer::new(17)
            .input("x", F32, "n, 3")
            .scalar("factor", factor)
            .scalar("floor", f32::NEG_INFINITY)
            .op("SequenceConstruct", "x", "list")
            .node("ConcatFromSequence", "list", "same", &[("axis", 0.into())])
            .op("Add", "same, floor", "masked")
            .op("Max", "same, masked", "kept")
            .op("Mul", "kept, factor", "scaled")
            .op("Exp", "scaled", "grown")
            .op("Sub", "grown, grown", "y");
        fs::write(folder.join("m.onnx"), model.output("y").bytes()).unwrap();
    };
    model(1.0);
    assert!(printed(folder, "run m.onnx --inputs in --find-nan").contains("no node makes"));
    store(folder, "bad/input_0.pb", "x", &[1.0, f32::NAN, 3.0]);
    assert!(refusal(folder, "run m.onnx --inputs bad --find-nan").contains("pass on"));
    model(20.0);
    let ran = anyshape(folder, "run m.onnx --inputs in --find-nan");
    assert!(ran.stdout.contains("min 0.0, max 0.0, mean 0.0, 2 NaN"), "{}", ran.stdout);
    let wanted = "node `grown` (Exp) is the first to make an infinity\n  \
                  input `scaled`: min 20.0, max 120.0, mean 70.0, 0 NaN\n";
    assert!(ran.status == Some(1) && ran.stderr.contains(wanted), "{}", ran.stderr);

    let text =
        "anyshape 1\n%x: f32[n, 3] = input x\n%m = neg %x\n%y = sqrt %m @\"root\"\noutput y = %y";
    fs::write(folder.join("m.any"), text).unwrap();
    assert!(refusal(folder, "run m.any --inputs in --find-nan").contains("`root` (sqrt)"));
}

#[test]
fn values_are_listed_and_exposed_by_pattern() {
    let folder = folder();
    let folder = folder.path();
    fs::write(folder.join("m.onnx"), layers(0.0)).unwrap();
    assert!(
        printed(folder, "check m.onnx --values").contains("product3: f32[n, 8]  (node `product3`)")
    );
    let report: Value =
        serde_json::from_str(&printed(folder, "check m.onnx --values --json")).unwrap();
    assert_eq!(report["values"].as_array().unwrap().len(), 8);
    let said = printed(folder, "run m.onnx --at n=2 --expose product? --expose product1");
    assert_eq!(said.matches("  product").count(), 4, "{said}");
    assert!(refusal(folder, "run m.onnx --at n=2 --expose sum*").contains("`sum*`"));
}

#[test]
fn check_lists_only_conditions_that_can_fail() {
    let folder = folder();
    let model = Writer::new(17).input("x", F32, "n").op("NonZero", "x", "y").output("y");
    fs::write(folder.path().join("m.onnx"), model.bytes()).unwrap();
    let said = printed(folder.path(), "check m.onnx");
    assert!(said.contains("count") && !said.contains("conditions"), "{said}");
    let text =
        "anyshape 1\n%x: f32[n] = input x\nrequire n >= 1\nrequire 2*n*n != n\nrequire n*n != n
                output y = %x";
    fs::write(folder.path().join("m.any"), text).unwrap();
    let said = printed(folder.path(), "check m.any");
    assert!(said.ends_with("conditions\n  n >= 1\n  n*n != n\n"), "{said}");
}

#[test]
fn a_call_is_given_by_whole_shapes_or_within_a_folder() {
    let folder = folder();
    let folder = folder.path();
    assert!(printed(folder, "run negate.onnx --at x=4,3").contains("y: f32[4, 3]"));
    assert!(printed(folder, "run unranked.onnx --at x=2,1,5").contains("y: i64[2, 1, 5]"));
    assert!(printed(folder, "run positions.onnx --at x=5").contains("y: f32[5]"));
    assert!(refusal(folder, "run negate.onnx --at z=4,3").contains("not an input"));
    assert!(refusal(folder, "run negate.onnx --at x=4,3,batch=5").contains("batch_size=4"));

    fs::create_dir(folder.join("many")).unwrap();
    for name in ["a", "b"] {
        let file = fs::File::create(folder.join(format!("many/{name}.npz"))).unwrap();
        let mut archive = zip::ZipWriter::new(file);
        archive.start_file("x.npy", zip::write::SimpleFileOptions::default()).unwrap();
        std::io::copy(&mut fs::File::open(folder.join("x.npy")).unwrap(), &mut archive).unwrap();
        archive.finish().unwrap();
    }
    assert_eq!(
        printed(folder, "bench negate.onnx --inputs many --seconds 0").matches("median").count(),
        2
    );
    printed(folder, "run negate.onnx --inputs many --outputs out");
    assert_eq!(
        read_tensor(&fs::read(folder.join("out/b/output_0.pb")).unwrap()).unwrap().1.len(),
        6
    );
    printed(folder, "verify negate.onnx --inputs many --expected out");
}

#[test]
fn explain_names_every_node_and_folds_equal_layers() {
    let folder = folder();
    let folder = folder.path();
    let mut model = Writer::new(17).input("x", F32, "n, 8").ints("heads", &[-1, 2, 4]);
    for (number, name) in ["q", "k"].into_iter().enumerate() {
        model = model
            .constant(
                &format!("w{name}"),
                &Tensor::new(&[8, 8], &[number as f32 + 1.0; 64]).unwrap(),
            )
            .op("MatMul", &format!("x, w{name}"), &format!("{name}_product"))
            .op("Reshape", &format!("{name}_product, heads"), &format!("{name}_heads"));
    }
    let model = model
        .op("Add", "q_heads, k_heads", "sum")
        .op("Identity", "sum", "copy")
        .op("Softmax", "copy", "y")
        .op("Shape", "x", "size");
    fs::write(folder.join("m.onnx"), model.output("y, size").bytes()).unwrap();
    let said = printed(folder, "explain m.onnx");
    assert!(said.contains("f32[n, 16]\n  nodes: q_product, k_product\n"), "{said}");
    assert!(
        ["q_heads", "k_heads", "sum", "copy", "size"].iter().all(|it| said.contains(it)),
        "{said}"
    );

    fs::write(folder.join("m.onnx"), layers(0.0)).unwrap();
    printed(folder, "explain m.onnx --at n=3 --svg g.svg");
    let picture = fs::read_to_string(folder.join("g.svg")).unwrap();
    assert_eq!((picture.matches("<title>").count(), picture.matches("<polygon").count()), (1, 2));
    assert!(
        [">×4<", ">h0<", ">h4<", "input or output"].iter().all(|it| picture.contains(it)),
        "{picture}"
    );
}

#[test]
fn a_model_with_state_is_profiled_at_its_length() {
    let folder = folder();
    let text = "anyshape 1\n%x: f32[2, n] = input x\n %past: f32[2, past] = input past
                %all = concat %past, %x axis 1\n %y = neg %all\n output y = %y\n output present = %all";
    fs::write(folder.path().join("m.any"), text).unwrap();
    printed(
        folder.path(),
        "explain m.any --bind present=past --at n=1,past=40 --profile --trace t.json",
    );
    let trace: Value =
        serde_json::from_slice(&fs::read(folder.path().join("t.json")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events[0]["args"]["flops"], 2 * 41, "{trace}");
}
