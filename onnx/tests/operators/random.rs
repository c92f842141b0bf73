use anyshape_core::{DType, Tensor};
use anyshape_onnx::write::{Attribute, Writer};

use crate::harness::{Program, op, tensor};

const COUNT: usize = 20_000;

/// The first output of a node whose first operand is `x`.
fn draw(operator: &str, operands: &str, x: &Tensor, attributes: &[(&str, Attribute)]) -> Vec<f64> {
    let model = Writer::new(22)
        .input("x", x.dtype(), "a, b")
        .scalar("quarter", 0.25f32)
        .scalar("yes", true);
    let graph = Program::new(model.node(operator, operands, "y", attributes).output("y")).import();
    let outputs = graph.unwrap().interpret(std::slice::from_ref(x)).unwrap();
    outputs[0].scalars().map(|value| value.to_f64()).collect()
}

fn filled(dtype: DType, value: f64) -> Tensor {
    Tensor::from_fn(dtype, &[2, COUNT / 2], |_| value.into()).unwrap()
}

/// Checks a share of the values to within four standard deviations.
#[track_caller]
fn assert_share(values: &[f64], test: impl Fn(f64) -> bool, chance: f64) {
    let count = values.len() as f64;
    let share = values.iter().filter(|&&value| test(value)).count() as f64 / count;
    assert!((share - chance).abs() <= 4.0 * (chance * (1.0 - chance) / count).sqrt(), "{share}");
}

#[test]
fn distributions_have_their_shapes() {
    for dtype in [DType::F32, DType::F64] {
        let x = &filled(dtype, 0.3);
        let uniform =
            draw("RandomUniformLike", "x", x, &[("low", 2.0.into()), ("high", 6.0.into())]);
        assert_share(&uniform, |value| (2.0..=6.0).contains(&value), 1.0);
        assert_share(&uniform, |value| value < 3.0, 0.25);
        let rises: Vec<f64> = uniform.chunks(2).map(|pair| pair[1] - pair[0]).collect();
        assert_share(&rises, |rise| rise > 2.0, 0.125);
        let normal =
            draw("RandomNormalLike", "x", x, &[("mean", 1.0.into()), ("scale", 2.0.into())]);
        assert_share(&normal, |value| value < 1.0, 0.5);
        assert_share(&normal, |value| value > 5.0, 0.02275);
        assert_share(&draw("Bernoulli", "x", x, &[]), |value| value == 1.0, 0.3);
    }
    let logits = tensor("f32[1, 4] 0 -inf 1.0986123 -inf");
    let classes = draw("Multinomial", "x", &logits, &[("sample_size", (COUNT as i64).into())]);
    assert_share(&classes, |class| class == 2.0, 0.75);
    assert_share(&classes, |class| class == 0.0 || class == 2.0, 1.0);
}

#[test]
fn seeds_decide_the_values() {
    let seeded = |operator, seed: f64| {
        draw(operator, "", &tensor("f32[1, 1]"), &[("seed", seed.into()), ("shape", [8].into())])
    };
    for operator in ["RandomUniform", "RandomNormal"] {
        assert_eq!(seeded(operator, 1.0), seeded(operator, 1.0));
        assert!(seeded(operator, 1.0).iter().all(|value| !seeded(operator, 2.0).contains(value)));
    }
}

#[test]
fn training_dropout_keeps_the_mean() {
    let kept = draw("Dropout", "x, quarter, yes", &filled(DType::F32, 3.0), &[]);
    assert_share(&kept, |value| value == 0.0, 0.25);
    assert_share(&kept, |value| value == 0.0 || value == 4.0, 1.0);
    op("Dropout", 22)
        .check(&["f32[2] 1 2", "f32[] 0.9", "bool[] 0"], &["f32[2] 1 2", "bool[2] 1 1"]);
}
