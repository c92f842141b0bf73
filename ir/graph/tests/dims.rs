//! Dims, conditions and facts against plain integer arithmetic.

use anyshape_core::dim::{Env, flatten, unflatten};
use anyshape_core::{Cond, DType, Dim, Facts, Index, Sym, TensorType};
use anyshape_graph::{Graph, Op};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The values of three symbols, of which only the last may be negative, and two indices.
type Point = [i64; 5];

#[derive(Clone, Debug)]
enum Tree {
    Const(i64),
    Var(usize),
    Binary(u8, Box<[Tree; 2]>),
    Select(Box<(Test, Tree, Tree)>),
}

#[derive(Clone, Debug)]
enum Test {
    Compare(u8, Tree, Tree),
    And(Box<[Test; 2]>),
    Or(Box<[Test; 2]>),
}

impl Tree {
    fn dim(&self) -> Dim {
        match self {
            Tree::Const(n) => (*n).into(),
            Tree::Var(n @ ..3) => Sym::new(*n).into(),
            Tree::Var(n) => Index::new(n - 3).into(),
            Tree::Select(parts) => Dim::select(parts.0.cond(), parts.1.dim(), parts.2.dim()),
            Tree::Binary(op, parts) => {
                let (a, b) = (parts[0].dim(), parts[1].dim());
                match op {
                    0 | 1 => a + b,
                    2 => a - b,
                    3 | 4 => a * b,
                    5 => a.min(b),
                    6 => a.max(b),
                    7 => a.floor_div(b),
                    8 => a.ceil_div(b),
                    9 => a.trunc_div(b),
                    _ => a.modulo(b),
                }
            }
        }
    }

    /// `None` if any part divides by zero.
    fn value(&self, at: &Point) -> Option<i64> {
        match self {
            Tree::Const(n) => Some(*n),
            Tree::Var(n) => Some(at[*n]),
            Tree::Select(parts) => if parts.0.holds(at)? { &parts.1 } else { &parts.2 }.value(at),
            Tree::Binary(op, parts) => {
                let (a, b) = (parts[0].value(at)?, parts[1].value(at)?);
                let ratio = (b != 0).then(|| a as f64 / b as f64);
                Some(match op {
                    0 | 1 => a + b,
                    2 => a - b,
                    3 | 4 => a * b,
                    5 => a.min(b),
                    6 => a.max(b),
                    7 => ratio?.floor() as i64,
                    8 => ratio?.ceil() as i64,
                    9 => ratio? as i64,
                    _ => a - b * ratio?.floor() as i64,
                })
            }
        }
    }
}

impl Test {
    fn cond(&self) -> Cond {
        match self {
            Test::And(parts) => parts[0].cond() & parts[1].cond(),
            Test::Or(parts) => parts[0].cond() | parts[1].cond(),
            Test::Compare(op, a, b) => {
                let relations = [Dim::equals, Dim::differs, Dim::lt, Dim::le, Dim::gt, Dim::ge];
                relations[usize::from(*op)](&a.dim(), b.dim())
            }
        }
    }

    fn holds(&self, at: &Point) -> Option<bool> {
        Some(match self {
            Test::And(parts) => parts[0].holds(at)? & parts[1].holds(at)?,
            Test::Or(parts) => parts[0].holds(at)? | parts[1].holds(at)?,
            Test::Compare(op, a, b) => {
                let (a, b) = (a.value(at)?, b.value(at)?);
                [a == b, a != b, a < b, a <= b, a > b, a >= b][usize::from(*op)]
            }
        })
    }
}

fn tree(variables: usize, depth: u32) -> BoxedStrategy<Tree> {
    let leaf =
        prop_oneof![2 => (-3i64..9).prop_map(Tree::Const), 3 => (0..variables).prop_map(Tree::Var)];
    let grow = |part: BoxedStrategy<Tree>| {
        let two = || [part.clone(), part.clone()];
        prop_oneof![
            9 => (0..11u8, two()).prop_map(|(op, parts)| Tree::Binary(op, parts.into())),
            1 => (0..6u8, two(), two()).prop_map(|(op, [a, b], [then, otherwise])| {
                Tree::Select((Test::Compare(op, a, b), then, otherwise).into())
            }),
        ]
    };
    leaf.prop_recursive(depth, 16, 2, grow).boxed()
}

fn test(variables: usize) -> impl Strategy<Value = Test> {
    let compare = || {
        (0..6u8, tree(variables, 2), tree(variables, 1))
            .prop_map(|(op, a, b)| Test::Compare(op, a, b))
    };
    prop_oneof![
        6 => compare(),
        1 => [compare(), compare()].prop_map(|parts| Test::And(parts.into())),
        1 => [compare(), compare()].prop_map(|parts| Test::Or(parts.into())),
    ]
}

fn env(at: &Point) -> Env<'_> {
    Env { syms: &at[..3], indices: &at[3..] }
}

/// Symbols `a`, `b` and `c`, and indices below `a` and 4.
fn facts() -> Facts {
    let mut facts = Facts::default();
    let a = facts.symbol("a", Some(0));
    facts.symbol("b", Some(0));
    facts.symbol("c", None);
    facts.indices(&[a.into(), 4.into()]);
    facts
}

/// Small points within what [`facts`] allows.
fn points() -> impl Iterator<Item = Point> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..400).map(move |_| {
        let a = rng.i64(1..10);
        [a, rng.i64(0..10), rng.i64(-6..10), rng.i64(0..a), rng.i64(0..4)]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(ProptestConfig::default().cases * 8)
    })]

    #[test]
    fn normal_form_keeps_values(tree in tree(5, 4)) {
        let dim = tree.dim();
        for (at, value) in points().filter_map(|at| Some((at, tree.value(&at)?))) {
            prop_assert_eq!(dim.eval(env(&at)), Some(value), "{:?} at {:?}", dim, at);
        }
    }

    #[test]
    fn ring_laws_hold_as_equality(a in tree(5, 2), b in tree(5, 2), c in tree(5, 2)) {
        let (a, b, c) = (a.dim(), b.dim(), c.dim());
        if !(&a + &b + &c).is_undefined() {
            prop_assert_eq!(&a * (&b + &c), &c * &a + &b * &a);
            prop_assert_eq!(&a + &b - &a, b);
        }
    }

    #[test]
    fn conditions_and_their_negations_keep_values(test in test(5)) {
        let (cond, negated) = (test.cond(), !test.cond());
        for (at, holds) in points().filter_map(|at| Some((at, test.holds(&at)?))) {
            prop_assert_eq!(cond.eval(env(&at)), Some(holds), "{:?} at {:?}", cond, at);
            prop_assert_eq!(negated.eval(env(&at)), Some(!holds), "{:?} at {:?}", negated, at);
        }
    }

    #[test]
    fn facts_are_sound(
        assumed in prop::collection::vec(prop_oneof![test(2), test(3), test(5)], 0..4),
        tree in tree(5, 3),
        claim in test(5),
    ) {
        let facts = assumed.iter().fold(facts(), |facts, test| facts.assuming(&test.cond()));
        let (dim, cond) = (facts.simplify(&tree.dim()), facts.simplify_cond(&claim.cond()));
        let ((low, high), proved) = (facts.range(&tree.dim()), facts.proves(&claim.cond()));
        for at in points().filter(|at| assumed.iter().all(|test| test.holds(at) == Some(true))) {
            if let Some(value) = tree.value(&at) {
                prop_assert_eq!(dim.eval(env(&at)), Some(value), "{:?} at {:?}", dim, at);
                prop_assert!((low..=high).contains(&value.into()), "{}..={} at {:?}", low, high, at);
            }
            if let Some(holds) = claim.holds(&at) {
                prop_assert_eq!(cond.eval(env(&at)), Some(holds), "{:?} at {:?}", cond, at);
                prop_assert!(holds || !proved);
            }
        }
    }

    #[test]
    fn dims_read_back_from_text(tree in tree(2, 4)) {
        let mut graph = Graph::new();
        let shape = ["a", "two words"].map(|name| graph.symbol(name).into());
        graph.input("x", TensorType::new(DType::F32, shape));
        let Ok(node) = graph.dim(&tree.dim()) else { return Ok(()) };
        graph.output("y", node);
        let text = graph.tidied().unwrap().text().to_string();
        // A branch that divides by a constant 0 has no spelling.
        if !text.contains("undefined") {
            let read = Graph::parse(&text).map_err(|e| TestCaseError::fail(format!("{e}\n{text}")))?;
            prop_assert_eq!(read.text().to_string(), text);
            prop_assert!(matches!(read[read.outputs()[0].1].op, Op::Dims(..) | Op::Fill(..)));
        }
    }
}

fn symbols() -> [Dim; 3] {
    [0, 1, 2].map(|n| Sym::new(n).into())
}

#[test]
fn equal_sizes_compare_equal() {
    let [a, b, _] = &symbols();
    assert_eq!(b - (a + 1), b - a - 1);
    assert_eq!(Dim::from(-7).ceil_div(2), -3);
    assert_eq!(a.floor_div(2) + b, b + a.floor_div(2));
    assert_eq!(a.min(b), b.min(a));
    assert_eq!(a - a, 0);
    assert_eq!((a.max(b) * a.max(b)).eval(Env::new(&[3, 2])), Some(9));
    assert_eq!((a * b * 384).floor_div(a * 12), b * 32);
}

#[test]
fn overflow_has_no_value() {
    let [a, b, _] = &symbols();
    assert!((a * i64::MAX * 2).is_undefined());
    assert!(Dim::from(i64::MIN).floor_div(-1).is_undefined());
    assert_eq!((a * b).eval(Env::new(&[1 << 32, 1 << 31])), None);
    assert_eq!(a.floor_div(b).eval(Env::new(&[1, 0])), None);
}

#[test]
fn reshaped_indices_cancel_and_stay_in_range() {
    let [a, b, _] = symbols();
    let (mut facts, shape) = (facts(), [a, b, 12.into(), 32.into()]);
    let index = facts.indices(&shape);
    let position = flatten(&index, &shape);
    assert!(facts.proves(&position.within(shape.iter().product::<Dim>())));
    assert_eq!(facts.simplify_all(&unflatten(&position, &shape)), index);
}

#[test]
fn guards_narrow_and_simplify() {
    let [a, b, _] = &symbols();
    assert_eq!(facts().assuming(&a.le(512)).simplify(&a.min(512)), *a);
    assert_eq!(facts().assuming(&a.modulo(8).equals(0)).simplify(&(a.floor_div(8) * 8)), *a);
    assert!(facts().assuming(&(a * b).differs(0)).proves(&b.ge(1)));
    assert!(!facts().proves(&b.ge(1)));
}

#[test]
fn a_remainder_is_not_dropped_over_a_negative_divisor() {
    let [a, _, c] = &symbols();
    let quotient = facts().simplify(&(a + Index::new(0)).floor_div(a * c));
    assert_eq!(quotient.eval(env(&[5, 0, -1, 1, 0])), Some(-2));
}

#[test]
fn an_index_is_below_an_extent_of_any_form() {
    let [a, b, c] = &symbols();
    for extent in [c.max(0), a.min(b), (a + 1).floor_div(2), Dim::select(a.equals(1), b, a)] {
        let mut facts = facts();
        let index = Dim::from(facts.index(&extent));
        assert!(facts.proves(&index.within(&extent)), "{extent:?}");
    }
}

#[test]
fn divisions_are_not_merged_into_an_overflow() {
    let [a, ..] = symbols();
    assert_eq!(a.ceil_div(1i64 << 60).ceil_div(16).eval(Env::new(&[3])), Some(1));
}
