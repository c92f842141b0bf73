//! Files that a release wrote or read, which every later one must. `runtime/tests` has more artifacts,
//! and `tuning.rs` uses the tuning file. Each artifact here lies beside the model that it was made from.

use anyshape::plugin::{self, Call, Operator};
use anyshape::{DType, Model, Operators, Options, Precision, Target, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::call;

use crate::gpu::executed::on_emulator;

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

#[test]
#[cfg_attr(
    not(all(target_arch = "x86_64", target_os = "linux")),
    ignore = "its code is for x86-64 Linux"
)]
fn an_artifact_of_version_1_calls_a_native_operator() {
    fn above(call: &Call) -> plugin::Result<()> {
        let (x, least) = (call.input::<f32>(0)?, call.int("least")?.ok_or("it needs `least`")?);
        let kept: Vec<f32> = x.iter().copied().filter(|&value| value > least as f32).collect();
        call.set_size("count", kept.len())?;
        call.output::<f32>(0)?.copy_from_slice(&kept);
        Ok(())
    }
    let mut operators = Operators::new();
    operators.add(Operator::new("com.example.Above", "f32[n] -> f32[count]", above)).unwrap();
    let model = Options::new().operators(operators).load("stored/version1-native.anyshape");
    let x = Tensor::new(&[5], &[9f32, 1.0, 5.0, 4.0, 30.0]).unwrap();
    let expected = [0x41a0_af2e, 0x4115_b419, 0x436f_2ea7].map(f32::from_bits);
    assert_eq!(floats(&model.unwrap(), x), [expected]);
}

#[test]
fn gpu_artifacts_of_each_version() {
    let x = Tensor::new(&[2, 4], &[1f32, 2.0, 3.0, 4.0, -5.0, 6.0, 7.0, 8.0]).unwrap();
    // The second also has cubins, and code for a CPU.
    let paths = ["stored/version1-gpu.anyshape", "stored/version2-gpu.anyshape"];
    assert_eq!(floats(&Model::load(paths[1]).unwrap(), x.clone()), [[22.0, 36.0]]);
    on_emulator(&[Target::Cuda], |gpu| {
        for path in paths {
            assert_eq!(floats(&gpu.load(path).unwrap(), x.clone()), [[22.0, 36.0]]);
        }
    });
}
