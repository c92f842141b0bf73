//! Each spelling that the rules know is found, and keeps its meaning on special values too.

use anyshape::{DType, Tensor};
use anyshape_graph::Graph;
use anyshape_tests::{difference, inputs, parse};

fn operators(graph: &Graph) -> String {
    let uses = graph.use_counts();
    let names = graph.ids().filter(|id| uses[id.get()] > 0).map(|id| graph[id].op.name());
    names
        .filter(|name| !["input", "fill", "broadcast"].contains(name))
        .collect::<Vec<_>>()
        .join(" ")
}

/// `body` has lines separated by `;`, makes `%y`, and may use these inputs and any `%cNUMBER`.
fn expect(body: &str, expected: &str) {
    let mut text = "%x: f32[b, m, n] = input x\n %z: f32[b, n, m] = input z\n".to_owned();
    let constants =
        [("one", 1.0), ("two", 2.0), ("three", 3.0), ("half", 0.5), ("zero", 0.0), ("eps", 0.25)];
    let roots = [("root2", 2f64.sqrt()), ("root_half", 0.5f64.sqrt()), ("minus_half", -0.5)];
    text.extend(
        constants
            .iter()
            .chain(&roots)
            .map(|(name, value)| format!("%{name}: f32[] = fill {value}\n")),
    );
    let graph = parse(&format!("{text}{}\noutput y = %y", body.replace(';', "\n")));
    let rewritten = anyshape_passes::rewrite(&graph).unwrap();
    assert_eq!(operators(&rewritten), expected, "{body}");
    for (syms, special) in [[2, 3, 5], [1, 1, 1], [2, 0, 3], [2, 3, 0]].iter().flat_map(|syms| {
        [0.5, -0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|special| (syms, special))
    }) {
        let mut inputs = inputs(&graph, syms);
        let element = |at| if at == 0 { special.into() } else { inputs[0].get(at) };
        inputs[0] = Tensor::from_fn(DType::F32, inputs[0].shape(), element).unwrap();
        let [ours, expected] = [&rewritten, &graph].map(|graph| graph.interpret(&inputs).unwrap());
        assert_eq!(difference(&ours, &expected), None, "{body} at {syms:?} with {special}");
    }
}

#[test]
fn algebra() {
    expect("%a = mul %one, %x; %b = div %a, %one; %c = neg %b; %d = neg %c; %y = pow %d, %one", "");
    expect("%y = pow %x, %two", "mul");
    expect("%y = pow %x, %three", "mul mul");
    expect("%a = lt %x, %one; %b = not %a; %y = not %b", "lt");
    // These would change NaN, an infinity or a zero's sign.
    expect("%y = mul %x, %zero", "mul");
    expect("%y = sub %x, %x", "sub");
    expect("%y = pow %x, %half", "pow");
}

#[test]
fn transposes_cancel_through_maps() {
    let there = "%t = transpose %x axes [2, 0, 1];";
    expect(
        &format!(
            "{there} %a = tanh %t; %b = mul %a, %t; %c = sub %b, %two; %y = transpose %c axes [1, 2, 0]"
        ),
        "tanh mul sub",
    );
    expect(&format!("{there} %a = abs %t; %y = transpose %a axes [1, 0, 2]"), "abs transpose");
    let split = "%r: f32[b, m*n, 1] = reshape %x; %w: f32[b, m*n, 3] = broadcast %r; %t = transpose %w axes [0, 2, 1]; %s: f32[b, 3, m, n] = reshape %t;";
    expect(&format!("{split} %y = transpose %s axes [0, 2, 3, 1]"), "reshape reshape");
    expect(
        &format!("{split} %y = transpose %s axes [0, 3, 2, 1]"),
        "reshape transpose reshape transpose",
    );
    expect("%a: f32[b, 1, m*n] = reshape %x; %y = transpose %a axes [1, 0, 2]", "reshape");
}

#[test]
fn gelu() {
    for scaled in ["div %x, %root2", "mul %root_half, %x"] {
        let step = format!("%s = {scaled}; %e = erf %s; %p = add %one, %e;");
        expect(&format!("{step} %a = mul %x, %p; %y = mul %a, %half"), "gelu");
        expect(&format!("{step} %a = div %x, %two; %y = mul %p, %a"), "gelu");
        expect(&format!("{step} %a = mul %half, %p; %y = mul %a, %x"), "gelu");
    }
    expect(
        "%s = div %x, %two; %e = erf %s; %p = add %e, %one; %a = mul %x, %p; %y = mul %a, %half",
        "div erf add mul mul",
    );
}

#[test]
fn norms() {
    let power = |x| format!("%q = pow {x}, %two; %v = mean %q axes [2]; %e = add %v, %eps;");
    let centered = format!("%m = mean %x axes [2]; %c = sub %x, %m; {}", power("%c"));
    expect(&format!("{centered} %d = sqrt %e; %y = div %c, %d"), "layer_norm");
    expect(
        &format!("{} %d = sqrt %e; %r = div %one, %d; %y = mul %r, %x", power("%x")),
        "rms_norm",
    );
    expect(&format!("{} %r = pow %e, %minus_half; %y = mul %x, %r", power("%x")), "rms_norm");
    expect(
        "%q = mul %x, %x; %v = mean %q axes [1]; %e = add %v, %eps; %d = sqrt %e; %y = div %x, %d",
        "mul mean add sqrt div",
    );
}

#[test]
fn softmax_and_attention() {
    let spelled = "%k = reduce %s with max axes [2]; %d = sub %s, %k; %e = exp %d; %t = reduce %e with add axes [2]; %w = div %e, %t;";
    let scores = "%p = matmul %x, %z; %s = div %p, %three;";
    expect(&format!("%s = abs %x; {spelled} %y = abs %w"), "abs softmax abs");
    expect(
        &format!("{scores} {spelled} %v = transpose %z axes [0, 2, 1]; %y = matmul %w, %v"),
        "transpose attention",
    );
    let values = "%v = transpose %z axes [0, 2, 1];";
    expect(
        &format!(
            "{scores} {values} %w = softmax %s; %n = ne %w, %w; %f = select %n, %zero, %w; %y = matmul %f, %v"
        ),
        "transpose attention",
    );
    expect(
        &format!(
            "{scores} {values} %r: f32[b, 1, m, m] = reshape %s; %w = softmax %r; %f: f32[b, m, m] = reshape %w; %y = matmul %f, %v"
        ),
        "transpose attention",
    );
    // Scores that no matmul gave, and weights that are needed anyway.
    expect("%w = softmax %x; %y = matmul %w, %z", "softmax matmul");
    expect(
        &format!("{scores} {values} %w = softmax %s; %y = matmul %w, %v; output w = %w"),
        "matmul div softmax transpose matmul",
    );
}

#[test]
fn a_deep_residual_network_keeps_every_anchor() {
    let mut text = "%h0: f32[b, s, 8] = input x\n".to_owned();
    for n in 0..150 {
        text += &format!(
            "%t{n} = transpose %h{n} axes [0, 2, 1]\n %p{n} = matmul %h{n}, %t{n}\n %w{n} = softmax %p{n}
             %a{n} = matmul %w{n}, %h{n}\n %h{} = add %h{n}, %a{n}\n",
            n + 1
        );
    }
    let rewritten = anyshape_passes::rewrite(&parse(&format!("{text}output y = %h150"))).unwrap();
    assert_eq!(operators(&rewritten), ["transpose attention add"; 150].join(" "));
}
