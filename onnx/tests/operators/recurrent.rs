use crate::dense::{Dense, sum};
use crate::harness::{op, text};

const HIDDEN: usize = 2;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The next `h` and `c` of one unit, from each gate's sum over the input, and over some `h`.
type Cell = fn(
    &dyn Fn(usize, usize) -> f64,
    &dyn Fn(usize, usize, &[f64]) -> f64,
    usize,
    [&[f64]; 2],
) -> [f64; 2];

const RNN: Cell = |w, r, j, [h, _]| [(w(0, j) + r(0, j, h)).tanh(), 0.0];

const GRU: Cell = |w, r, j, [h, _]| {
    let kept: Vec<f64> = (0..HIDDEN).map(|k| sigmoid(w(1, k) + r(1, k, h)) * h[k]).collect();
    let update = sigmoid(w(0, j) + r(0, j, h));
    [(1.0 - update) * (w(2, j) + r(2, j, &kept)).tanh() + update * h[j], 0.0]
};

const GRU_LINEAR_FIRST: Cell = |w, r, j, [h, _]| {
    let [update, reset] = [0, 1].map(|gate| sigmoid(w(gate, j) + r(gate, j, h)));
    [(1.0 - update) * (w(2, j) + reset * r(2, j, h)).tanh() + update * h[j], 0.0]
};

const LSTM: Cell = |w, r, j, [h, c]| {
    let [input, output, forget, candidate] = [0, 1, 2, 3].map(|gate| w(gate, j) + r(gate, j, h));
    let cell = sigmoid(forget) * c[j] + sigmoid(input) * candidate.tanh();
    [sigmoid(output) * cell.tanh(), cell]
};

#[test]
fn both_directions_over_sequences_of_different_lengths() {
    let cases = [
        (op("RNN", 14), 1, RNN),
        (op("GRU", 14), 3, GRU),
        (op("GRU", 14).with("linear_before_reset", 1), 3, GRU_LINEAR_FIRST),
        (op("LSTM", 14), 4, LSTM),
    ];
    for (case, gates, cell) in cases {
        let (lengths, width) = ([3, 1], gates * HIDDEN);
        let shapes: [&[usize]; 6] = [
            &[3, 2, 3],
            &[2, width, 3],
            &[2, width, HIDDEN],
            &[2, 2 * width],
            &[2, 2, HIDDEN],
            &[2, 2, HIDDEN],
        ];
        let [x, w, r, bias, h, c] = std::array::from_fn(|n| Dense::mixed(shapes[n], n as u64));
        // The states of item `b` in direction `d`, once it has taken these steps.
        let after = |d: usize, b: usize, times: Vec<usize>| {
            let first = [&h, &c].map(|state| [0, 1].map(|j| state.at(&[d, b, j])));
            times.into_iter().fold(first, |[h, c], time| {
                let row = |gate, j| gate * HIDDEN + j;
                let input = |gate, j| {
                    bias.at(&[d, row(gate, j)])
                        + sum(3, |k| w.at(&[d, row(gate, j), k]) * x.at(&[time, b, k]))
                };
                let back = |gate, j, h: &[f64]| {
                    bias.at(&[d, width + row(gate, j)])
                        + sum(HIDDEN, |k| r.at(&[d, row(gate, j), k]) * h[k])
                };
                let next = [0, 1].map(|j| cell(&input, &back, j, [&h, &c]));
                [0, 1].map(|state| next.map(|unit| unit[state]))
            })
        };
        let up_to = |d, b: usize, time| {
            after(
                d,
                b,
                if d == 0 { (0..=time).collect() } else { (time..lengths[b]).rev().collect() },
            )
        };
        let y = Dense::from_fn(&[3, 2, 2, HIDDEN], |i| {
            if i[0] < lengths[i[2]] { up_to(i[1], i[2], i[0])[0][i[3]] } else { 0.0 }
        });
        let [last_h, last_c] = [0, 1].map(|state| {
            Dense::from_fn(&h.shape, |i| {
                up_to(i[0], i[1], [lengths[i[1]] - 1, 0][i[0]])[state][i[2]]
            })
            .text()
        });
        let operands = [
            &x.text(),
            &w.text(),
            &r.text(),
            &bias.text(),
            &text("i32", &[2], lengths),
            &h.text(),
            &c.text(),
        ];
        let spare = usize::from(gates < 4);
        let case = case.with("direction", "bidirectional");
        case.check(
            &operands.map(String::as_str)[..7 - spare],
            &[y.text().as_str(), &last_h, &last_c][..3 - spare],
        );
    }
}

#[test]
fn layouts_clipping_and_no_steps() {
    let (w, r) = ("f32[1, 1, 1] 1", "f32[1, 1, 1] 2");
    let rnn = op("RNN", 14).with("activations", &["Relu"][..]);
    let x = "f32[2, 2, 1] 1 2 3 4";
    rnn.check(&[x, w, r], &["f32[2, 1, 2, 1] 1 2 5 8", "f32[1, 2, 1] 5 8"]);
    rnn.clone()
        .with("layout", 1)
        .check(&[x, w, r], &["f32[2, 2, 1, 1] 1 4 3 10", "f32[2, 1, 1] 4 10"]);
    rnn.clone().with("clip", 6.0).check(&[x, w, r], &["f32[2, 1, 2, 1] 1 2 5 6"]);
    rnn.check(
        &["f32[0, 1, 1]", w, r, "", "", "f32[1, 1, 1] 7"],
        &["f32[0, 1, 1, 1]", "f32[1, 1, 1] 7"],
    );
    rnn.check(
        &[x, w, r, "", "i32[2] 0 1", "f32[1, 2, 1] 7 7"],
        &["f32[2, 1, 2, 1] 0 16 0 0", "f32[1, 2, 1] 0 16"],
    );
    rnn.refuses(&[x, "f32[1, 1, 2]", r], "`W` must have the shape");
}

#[test]
fn peepholes_see_the_old_cell_and_then_the_new() {
    let lstm = op("LSTM", 14).with("activations", &["Affine", "Relu", "Relu"][..]);
    let operands = [
        "f32[1, 1, 1] 1",
        "f32[1, 4, 1] 1 1 1 1",
        "f32[1, 4, 1] 0 0 0 0",
        "",
        "",
        "",
        "f32[1, 1, 1] 2",
        "f32[1, 3] 1 2 3",
    ];
    lstm.check(&operands, &["f32[1, 1, 1, 1] 595", "f32[1, 1, 1] 595", "f32[1, 1, 1] 17"]);
    lstm.with("input_forget", 1)
        .check(&operands, &["f32[1, 1, 1, 1] 0", "f32[1, 1, 1] 0", "f32[1, 1, 1] -1"]);
}
