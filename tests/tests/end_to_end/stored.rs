//! Files that a release wrote or read, which every later one must. `runtime/tests` has the artifacts,
//! and `tuning.rs` uses the tuning file.

use anyshape::{DType, Model, Operators, Options, Precision, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::call;

fn rows(values: &[f32]) -> Tensor {
    let all: Vec<f32> = values.iter().flat_map(|&value| [value; 8]).collect();
    Tensor::new(&[values.len(), 8], &all).unwrap()
}

fn floats(model: &Model, x: Tensor) -> Vec<Vec<f32>> {
    let outputs = call(model, &[x]).unwrap();
    outputs.iter().map(|output| output.as_slice().unwrap().to_vec()).collect()
}

#[test]
fn a_model_of_version_1() {
    let model = Model::load("stored/version1.any").unwrap();
    assert_eq!(floats(&model, rows(&[1.0, 2.0])), [vec![6.0, 6.0, 12.0, 12.0], vec![6.0, 18.0]]);
    assert_eq!(floats(&model, rows(&[1.0])), [vec![-6.0, -6.0], vec![6.0]]);
    assert!(call(&model, &[rows(&[0.0; 101])]).is_err());
}

#[test]
fn a_model_of_version_2() {
    let model = Options::new().seed(7).load("stored/version2.any").unwrap();
    assert_eq!(call(&model, &[]).unwrap()[0].as_slice(), Ok(&[7i64][..]));
}

#[test]
fn operators_of_version_1() {
    let mut operators = Operators::new();
    operators.load("stored/version1.operators.any").unwrap();
    let writer = Writer::new(21).opset("com.example", 1).input("x", DType::F32, "n, 8");
    let file = writer.op("com.example.Scale", "x", "y").output("y").bytes();
    let model = Options::new().operators(operators).load_bytes(&file).unwrap();
    assert_eq!(floats(&model, rows(&[1.5])), [[3.0; 8]]);
}

#[test]
fn a_calibration_of_version_1() {
    let options = Options::new().precision(Precision::Int8);
    let options = options.calibration("stored/version1.calibration.json").unwrap();
    let totals = &floats(&options.load("stored/version1.any").unwrap(), rows(&[1.0, 50.0]))[1];
    // The file's range ends at 2, so 50 counts as that.
    assert!((totals[0] - 6.0).abs() < 0.1 && (totals[1] - 18.0).abs() < 0.3, "{totals:?}");
}
