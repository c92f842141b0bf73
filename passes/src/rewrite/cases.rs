//! Tests every rewrite rule against the interpreter.
//!
//! A case is saturated, and then each e-node must evaluate to the same as its e-class, whether or
//! not it would be extracted. Each case is also tried with each of its numbers wrong, which tests
//! the rules' conditions.

use std::collections::BTreeSet;

use anyshape_core::scalar::{Binary, Compare, Func, Unary};
use anyshape_core::{DType, Scalar, Tensor, TensorType};
use anyshape_graph::{Graph, NodeId, Op, Result, t};
use anyshape_program::run::sizes;
use egg::Id;
use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::language::{self, EGraph, ENode, Head};
use super::{attention, rules, saturate};

/// Lines are separated by `;`. They may use `%x` and `%w`, `[b, m, n]`, and `%z`, `[b, n, m]`. A
/// number in braces is a scalar.
fn cases() -> Vec<(DType, String)> {
    let mut floats = Vec::new();
    let mut add = |case: String| floats.push(case);
    for scaled in ["div %x, {1.4142135}", "mul {0.70710677}, %x"] {
        let step = format!("%s = {scaled}; %e = erf %s; %p = add {{1}}, %e");
        add(format!("{step}; %a = mul %x, %p; %y = mul %a, {{0.5}}"));
        add(format!("{step}; %a = div %x, {{2}}; %y = mul %p, %a"));
        add(format!("{step}; %a = mul {{0.5}}, %p; %y = mul %a, %x"));
    }
    for axis in [1, 2] {
        let power =
            format!("%q = pow %c, {{2}}; %v = mean %q axes [{axis}]; %e = add %v, {{0.25}}");
        for c in ["abs %x", "sub %x, %mean"] {
            let start = format!("%mean = mean %x axes [{axis}]; %c = {c}; {power}");
            add(format!("{start}; %d = sqrt %e; %y = div %c, %d"));
            add(format!("{start}; %d = sqrt %e; %r = div {{1}}, %d; %y = mul %r, %c"));
            add(format!("{start}; %r = pow %e, {{-0.5}}; %y = mul %c, %r"));
        }
        add(format!(
            "%k = reduce %x with max axes [{axis}]; %d = sub %x, %k; %e = exp %d
             %t = reduce %e with add axes [{axis}]; %y = div %e, %t"
        ));
    }
    for scores in ["matmul %w, %z", "div %p, {3}", "add %p, %bias", "abs %bias"] {
        let start = format!("%p = matmul %x, %z; %bias = matmul %w, %z; %s = {scores}");
        add(format!("{start}; %a = softmax %s; %y = matmul %a, %x"));
        add(format!(
            "{start}; %a = softmax %s; %n = ne %a, %a; %f = select %n, {{0}}, %a; %y = matmul %f, %x"
        ));
        for shape in ["b, 1, m, m", "b, 1, m*m"] {
            add(format!(
                "{start}; %r: f32[{shape}] = reshape %s; %a = softmax %r
                 %f: f32[b, m, m] = reshape %a; %y = matmul %f, %x"
            ));
        }
    }
    // These scores come from no matmul, so the weights keep their rounding.
    for half in ["f16", "bf16"] {
        let start = format!(
            "%a = softmax %x; %v: {half}[b, n, m] = cast %z; %values: f32[b, n, m] = cast %v"
        );
        let end = "%f: f32[b, m, n] = cast %h; %y = matmul %f, %values";
        add(format!("{start}; %h: {half}[b, m, n] = cast %a; {end}"));
        add(format!(
            "{start}; %n = ne %a, %a; %s = select %n, {{0}}, %a; %h: {half}[b, m, n] = cast %s; {end}"
        ));
        add(format!(
            "{start}; %r: f32[b*m, n] = reshape %x; %s = softmax %r; %g: {half}[b*m, n] = cast %s
             %h: {half}[b, m, n] = reshape %g; {end}"
        ));
    }
    // Two constants are multiplied first, at either end of a chain.
    let constants = "%d: f32[1, 8] = random seed 1 scale 1; %e: f32[8, 1] = random seed 2 scale 1";
    add(format!(
        "{constants}; %r: f32[b*m*n, 1] = reshape %x; %p = matmul %r, %d; %y = matmul %p, %e"
    ));
    add(format!(
        "{constants}; %r: f32[1, b*m*n] = reshape %x; %p = matmul %e, %r; %y = matmul %d, %p"
    ));
    let orders = ["0, 1, 2", "0, 2, 1", "1, 0, 2", "1, 2, 0", "2, 0, 1", "2, 1, 0"];
    for (p, q) in orders.iter().flat_map(|p| orders.map(|q| (p, q))) {
        let there = format!("%t = transpose %x axes [{p}]");
        add(format!("{there}; %a = neg %t; %y = transpose %a axes [{q}]"));
        add(format!("{there}; %r: f32[n, b, m] = reshape %t; %y = transpose %r axes [{q}]"));
        add(format!(
            "%a: f32[b, 1, m*n] = reshape %x; %t = transpose %a axes [{p}]; %y: f32[b, m, n] = reshape %t"
        ));
        add(format!(
            "%a: f32[b, m*n] = reshape %x; %t = transpose %a axes [1, 0]; %r: f32[m, n, b] = reshape %t; %y = transpose %r axes [{q}]"
        ));
    }
    let mut cases: Vec<_> = floats.into_iter().map(|case| (DType::F32, case)).collect();

    let moved = "%t = transpose %x axes [2, 0, 1]; %u = transpose %w axes [2, 0, 1]";
    for dtype in [DType::F32, DType::I64] {
        let mut add = |case: String| cases.push((dtype, case));
        add("%a = mul %x, {1}; %b = div %a, {1}; %c = neg %b; %d = neg %c; %y = pow %d, {1}".into());
        add("%a = pow %x, {2}; %b = pow %w, {3}; %y = add %a, %b".into());
        add("%a = lt %x, %w; %b = not %a; %y = not %b".into());
        let unary = Unary::ALL.iter().filter(|op| op.accepts(dtype)).map(|op| op.name());
        for f in unary.chain(Func::ALL.iter().filter(|_| dtype.is_float()).map(|op| op.name())) {
            add(format!("{moved}; %y = {f} %t"));
        }
        for f in Binary::ALL.iter().filter(|op| op.accepts(dtype)) {
            add(format!("{moved}; %a = {f} %t, %u; %y = {f} %a, {{3}}"));
        }
    }
    // An `f64` cannot tell these two apart.
    let near = "%a = mul %x, {1152921504606846976}; %b = mul %x, {1152921504606846977}";
    cases.push((DType::I64, format!("{near}; %y = xor %a, %b")));
    cases
}

/// The case as it is, and then with each number in turn replaced by 5.
fn graphs(dtype: DType, case: &str) -> impl Iterator<Item = Graph> {
    let pieces: Vec<&str> = case.split(['{', '}']).collect();
    (0..=pieces.len() / 2).map(move |wrong| {
        let mut text = format!(
            "anyshape 1\n %x: {dtype}[b, m, n] = input x\n %w: {dtype}[b, m, n] = input w
             %z: {dtype}[b, n, m] = input z\n"
        );
        let mut body = pieces[0].to_owned();
        for (number, pair) in (1..).zip(pieces[1..].chunks(2)) {
            let value = if number == wrong { "5" } else { pair[0] };
            text += &format!("%number{number}: {dtype}[] = fill {value}\n");
            body += &format!("%number{number}{}", pair[1]);
        }
        let text = format!("{text}{}\n output y = %y", body.replace(';', "\n"));
        Graph::parse(&text).unwrap_or_else(|error| panic!("{error}\n{text}"))
    })
}

/// Adds the definition of an e-node to `g`. The named parts of patterns have a definition only
/// here.
fn define(g: &mut Graph, egraph: &EGraph, node: &ENode, args: &[NodeId]) -> Result<NodeId> {
    let x = || t(args[0]);
    match node.head {
        Head::Part("scaled") => g.eval(x() * language::number(egraph, node.args[1]).to_f64()),
        Head::Part("erf_step") => g.eval((x() * 0.5f64.sqrt()).map(Func::Erf) + 1.0),
        Head::Part("centered") => {
            let mean = g.add(Op::Mean(vec![g.rank(args[0]) - 1]), args)?;
            g.map(Binary::Sub, &[args[0], mean])
        }
        Head::Part("safe_softmax") => {
            let (weights, zero) = (g.add(Op::Softmax, args)?, g.scalar(0f32.into()));
            let is_nan = g.map(Compare::Ne, &[weights, weights])?;
            g.select(is_nan, zero, weights)
        }
        Head::Attend { nan_to_zero } => attention::attend(g, args[0], args[1], nan_to_zero),
        _ => g.add(language::to_op(egraph, node), args),
    }
}

/// A graph whose outputs are in pairs that the rules have made equal.
fn claims(graph: &Graph, egraph: &EGraph) -> Graph {
    let (mut claims, mut first) = (graph.empty_like(), FxHashMap::<Id, NodeId>::default());
    let tensors = egraph.classes().filter(|class| class.data.is_some());
    let mut waiting: Vec<_> = tensors.flat_map(|it| it.iter().map(|node| (it.id, node))).collect();
    while !waiting.is_empty() {
        waiting.retain(|&(class, node)| {
            let args = node.args.iter().filter(|&&arg| egraph[arg].data.is_some());
            let Some(args) = args.map(|arg| first.get(arg).copied()).collect::<Option<Vec<_>>>()
            else {
                return true;
            };
            let id = define(&mut claims, egraph, node, &args).unwrap();
            let other = *first.entry(class).or_insert(id);
            [id, other].into_iter().for_each(|id| claims.output(&format!("{:?}", node.head), id));
            false
        });
    }
    claims
}

fn element(dtype: DType, has_specials: bool, random: &mut Rng) -> Scalar {
    let specials = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0];
    match random.usize(..40) {
        _ if dtype.is_int() => (random.i64(1..99) * if random.bool() { 1 } else { -1 }).into(),
        lot if has_specials && lot < specials.len() => specials[lot].into(),
        _ => (4.0 * random.f64() - 2.0).into(),
    }
}

/// `x` with NaN in place of each infinity.
fn masked(x: &Tensor) -> Tensor {
    let element =
        |at| Some(x.get(at)).filter(|it| it.to_f64().is_finite()).unwrap_or(f64::NAN.into());
    Tensor::from_fn(x.dtype(), x.shape(), element).unwrap()
}

fn agree(a: &Tensor, b: &Tensor) -> bool {
    let same = |(a, b): (Scalar, Scalar)| {
        let (x, y) = (a.to_f64(), b.to_f64());
        let is_close = y.is_finite() && (x - y).abs() <= 1e-5 * y.abs().max(1.0);
        a == b || a.dtype().is_float() && (is_close || x.is_nan() && y.is_nan())
    };
    a.shape() == b.shape() && a.scalars().zip(b.scalars()).all(same)
}

#[test]
fn every_rule_has_a_case_and_keeps_its_meaning() {
    let mut idle: BTreeSet<&str> = rules::all().iter().map(|rule| rule.name.as_str()).collect();
    let mut random = Rng::with_seed(1);
    for graph in cases().iter().flat_map(|(dtype, case)| graphs(*dtype, case)) {
        let (runner, _) = saturate(&graph);
        for name in runner.iterations.iter().flat_map(|round| round.applied.keys()) {
            idle.remove(name.as_str());
        }
        let mut applied = runner.iterations.iter().flat_map(|round| round.applied.keys());
        let is_reordered = applied.any(|name| name.as_str().starts_with("multiply-"));
        let claims = claims(&graph, &runner.egraph);
        let shapes = [[2, 3, 5], [3, 2, 2], [1, 1, 1], [2, 1, 3], [0, 2, 3], [2, 0, 3], [2, 3, 0]];
        for (syms, has_specials) in shapes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let ports = graph.inputs().iter().map(|(port, _)| &port.ty);
            let input = |ty: &TensorType| {
                let shape = sizes(&ty.shape, &syms).unwrap();
                Tensor::from_fn(ty.dtype, &shape, |_| element(ty.dtype, has_specials, &mut random))
            };
            let inputs: Vec<Tensor> = ports.map(input).map(|it| it.unwrap()).collect();
            let outputs = claims.interpret(&inputs).unwrap();
            for (pair, names) in outputs.chunks(2).zip(claims.outputs().chunks(2)) {
                let (head, text) = (&names[0].0, graph.outline());
                // The order of a chain of matmuls decides whether a sum meets both infinities.
                let is_chain = has_specials && head == "MatMul" && is_reordered;
                let same = if is_chain {
                    agree(&masked(&pair[0]), &masked(&pair[1]))
                } else {
                    agree(&pair[0], &pair[1])
                };
                assert!(same, "{head} at {syms:?}: {pair:#?}\n{text}");
            }
        }
    }
    assert!(idle.is_empty(), "no case applies {idle:#?}");
}
