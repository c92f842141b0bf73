//! The rewrite rules. Each has a name, a pattern, a result, and a condition that may bind more
//! variables of the result.

use std::collections::BTreeSet;
use std::f64::consts::FRAC_1_SQRT_2;
use std::sync::LazyLock;

use anyshape_core::dim::flatten;
use anyshape_core::dim::{Atom, Env};
use anyshape_core::scalar::{Binary, Func, Unary};
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{Scope, permuted, reindex};
use egg::{Applier, Id, Pattern, PatternAst, Subst, Symbol, Var};

use super::language::{self, EGraph, ENode, Leaf, Tables};

type Rule = egg::Rewrite<ENode, Tables>;

pub fn all() -> &'static [Rule] {
    static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
        [algebra, chains, movement, gelu, norms, attention].iter().flat_map(|set| set()).collect()
    });
    &RULES
}

macro_rules! rules {
    ($($name:literal: $from:expr => $to:expr $(, if $guard:expr)?;)*) => {
        vec![$(rule($name, &$from, &$to, [|_| true, $($guard)?])),*]
    };
}

fn algebra() -> Vec<Rule> {
    rules! {
        "commute-add": "(add ?a ?b)" => "(add ?b ?a)";
        "commute-mul": "(mul ?a ?b)" => "(mul ?b ?a)";
        "times-one": "(mul ?x (fill ?c ?s))" => "?x", if |m| m.is("?c", 1.0);
        "over-one": "(div ?x (fill ?c ?s))" => "?x", if |m| m.is("?c", 1.0);
        "double-neg": "(neg (neg ?x))" => "?x";
        "double-not": "(not (not ?x))" => "?x";
        "pow-one": "(pow ?x (fill ?c ?s))" => "?x", if |m| m.is("?c", 1.0);
        "square": "(pow ?x (fill ?c ?s))" => "(mul ?x ?x)", if |m| m.is("?c", 2.0);
        "cube": "(pow ?x (fill ?c ?s))" => "(mul (mul ?x ?x) ?x)", if |m| m.is("?c", 3.0);
        "scale-by-mul": "(mul ?x (fill ?c ?s))" => "(scaled ?x ?k)",
            if |m| m.is_float("?c") && m.bind("?k", Leaf::Number(m.number("?c").into()));
        "scale-by-div": "(div ?x (fill ?c ?s))" => "(scaled ?x ?k)",
            if |m| m.is_float("?c") && m.bind("?k", Leaf::Number(m.number("?c").recip().into()));
    }
}

/// Rules that reorder a chain of matmuls, if that is faster at some sizes and hardly slower at any.
fn chains() -> Vec<Rule> {
    rules! {
        "multiply-right-first": "(matmul (matmul ?a ?b) ?c)" => "(matmul ?a (matmul ?b ?c))",
            if |m| m.chain_costs().is_some_and(|[left, right]| is_safer(&right, &left));
        "multiply-left-first": "(matmul ?a (matmul ?b ?c))" => "(matmul (matmul ?a ?b) ?c)",
            if |m| m.chain_costs().is_some_and(|[left, right]| is_safer(&left, &right));
    }
}

/// Whether `new` multiply-adds are far fewer than `old` at some corner of small and large sizes, and at
/// no corner more by over what a launch costs. A program has one order for all sizes.
fn is_safer(new: &Dim, old: &Dim) -> bool {
    const LAUNCH: i64 = 1 << 17;
    let mut symbols = BTreeSet::new();
    for dim in [new, old] {
        dim.visit(&mut |atom| {
            symbols.extend(if let Atom::Sym(sym) = atom { Some(sym.get()) } else { None })
        });
    }
    if symbols.len() > 6 {
        return false;
    }
    let at = |corner: u32| {
        let mut syms = vec![1; symbols.last().map_or(0, |last| last + 1)];
        symbols
            .iter()
            .enumerate()
            .filter(|(bit, _)| corner >> bit & 1 == 1)
            .for_each(|(_, &sym)| syms[sym] = 1024);
        new.eval(Env::new(&syms)).zip(old.eval(Env::new(&syms)))
    };
    let corners: Option<Vec<_>> = (0..1 << symbols.len()).map(at).collect();
    corners.is_some_and(|all| {
        all.iter().all(|&(new, old)| new.saturating_sub(old) <= LAUNCH.max(old / 8))
            && all.iter().any(|&(new, old)| new < old - old / 4)
    })
}

/// Rules that cancel reshapes and transposes. `Graph::add` folds the first four cases too, but it does
/// not see the e-nodes that other rules create, and longer patterns need them folded to match.
fn movement() -> Vec<Rule> {
    let mut all = rules! {
        "idle-reshape": "(reshape ?x ?s)" => "?x", if |m| m.shape("?x") == m.shape("?s");
        "join-reshapes": "(reshape (reshape ?x ?t) ?s)" => "(reshape ?x ?s)";
        "idle-transpose": "(transpose ?x ?p)" => "?x", if |m| m.order("?p").is_sorted();
        "join-transposes": "(transpose (transpose ?x ?p) ?q)" => "(transpose ?x ?r)", if |m| {
            let joined = permuted(m.order("?p"), m.order("?q"));
            m.bind("?r", Leaf::Order(joined))
        };
        "round-trip": "(transpose (reshape (transpose ?x ?p) ?s) ?q)" => "(reshape ?x ?t)", if |m| {
            let (from, middle) = (m.shape("?x"), m.shape("?s"));
            let (index, to) = (Scope::index(middle.len()), permuted(middle, m.order("?q")));
            let mut source = vec![Dim::ZERO; from.len()];
            let moved = reindex(&index, middle, &permuted(from, m.order("?p")));
            m.order("?p").iter().zip(moved).for_each(|(&axis, at)| source[axis] = at);
            flatten(&source, from) == flatten(&permuted(&index, m.order("?q")), &to) && m.bind("?t", Leaf::Shape(to))
        };
        "transpose-of-ones": "(transpose ?x ?p)" => "(reshape ?x ?s)", if |m| {
            let (from, order) = (m.shape("?x"), m.order("?p"));
            let to = permuted(from, order);
            order.iter().filter(|&&axis| from[axis] != 1).is_sorted() && m.bind("?s", Leaf::Shape(to))
        };
    };
    // Transposes sink through maps, so that they meet and cancel. Extraction keeps that only where it
    // saves a pass over the data. `lower_convolutions` sinks its own always, adding more if it must.
    let unary = Unary::ALL.iter().map(|op| op.name()).chain(Func::ALL.iter().map(|op| op.name()));
    for f in unary {
        all.extend(rules! {
            "sink": format!("({f} (transpose ?x ?p))") => format!("(transpose ({f} ?x) ?p)");
        });
    }
    for f in Binary::ALL {
        all.extend(rules! {
            "sink-both": format!("({f} (transpose ?x ?p) (transpose ?y ?p))")
                => format!("(transpose ({f} ?x ?y) ?p)");
            "sink-past-fill": format!("({f} (transpose ?x ?p) (fill ?c ?s))")
                => format!("(transpose ({f} ?x (fill ?c ?t)) ?p)"),
                if |m| m.bind("?t", Leaf::Shape(m.shape("?x").to_vec()));
        });
    }
    all
}

fn gelu() -> Vec<Rule> {
    rules! {
        "erf-step": "(add (erf (scaled ?x ?k)) (fill ?c ?s))" => "(erf_step ?x)",
            if |m| m.is("?c", 1.0) && m.rounds_to("?k", FRAC_1_SQRT_2, "?x");
        "gelu-halved-last": "(scaled (mul ?x (erf_step ?x)) ?k)" => "(gelu ?x)",
            if |m| m.is("?k", 0.5);
        "gelu-halved-input": "(mul (scaled ?x ?k) (erf_step ?x))" => "(gelu ?x)",
            if |m| m.is("?k", 0.5);
        "gelu-halved-step": "(mul ?x (scaled (erf_step ?x) ?k))" => "(gelu ?x)",
            if |m| m.is("?k", 0.5);
    }
}

fn norms() -> Vec<Rule> {
    let power = "(add (mean_last (mul ?x ?x)) (fill ?e ?t))";
    rules! {
        "center": "(sub ?x (broadcast (mean_last ?x) ?s))" => "(centered ?x)";
        "rms-by-div": format!("(div ?x (broadcast (sqrt {power}) ?s))") => "(rms_norm ?x ?e)";
        "rms-by-reciprocal": format!("(mul ?x (broadcast (div (fill ?c ?t) (sqrt {power})) ?s))")
            => "(rms_norm ?x ?e)", if |m| m.is("?c", 1.0);
        "rms-by-pow": format!("(mul ?x (broadcast (pow {power} (fill ?c ?t)) ?s))")
            => "(rms_norm ?x ?e)", if |m| m.is("?c", -0.5);
        "layer-norm": "(rms_norm (centered ?x) ?e)" => "(layer_norm ?x ?e)";
    }
}

fn attention() -> Vec<Rule> {
    let powers = "(exp (sub ?x (broadcast (max_last ?x) ?s)))";
    let weights = "(softmax ?x)";
    let mut all = rules! {
        "softmax": format!("(div {powers} (broadcast (sum_last {powers}) ?s))") => "(softmax ?x)";
        "safe-softmax": format!("(select (ne {weights} {weights}) (fill ?c ?s) {weights})")
            => "(safe_softmax ?x)", if |m| m.is("?c", 0.0);
        "attend": "(matmul (softmax ?x) ?v)" => "(attend ?x ?v)";
        "safe-attend": "(matmul (safe_softmax ?x) ?v)" => "(safe_attend ?x ?v)";
        "attend-regrouped": "(matmul (reshape (softmax ?x) ?s) ?v)" => "(attend (reshape ?x ?s) ?v)",
            if |m| m.keeps_rows();
    };
    let halves: [(&str, Guard, Guard); 2] = [
        ("f16", |m| m.attends(DType::F16), |m| m.attends(DType::F16) && m.keeps_rows()),
        ("bf16", |m| m.attends(DType::BF16), |m| m.attends(DType::BF16) && m.keeps_rows()),
    ];
    for (half, attends, regroups) in halves {
        let product = |weights: String| format!("(matmul (to_f32 {weights}) (to_f32 ?v))");
        all.extend(rules! {
            "attend-halves": product(format!("(to_{half} (softmax ?x))")) => "(attend ?x ?v)", if attends;
            "safe-attend-halves": product(format!("(to_{half} (safe_softmax ?x))"))
                => "(safe_attend ?x ?v)", if attends;
            "attend-regrouped-halves": product(format!("(reshape (to_{half} (softmax ?x)) ?s)"))
                => "(attend (reshape ?x ?s) ?v)", if regroups;
        });
    }
    all
}

/// A match of a rule's pattern, which its condition inspects.
struct Match<'e> {
    egraph: &'e EGraph,
    subst: &'e Subst,
    bound: std::cell::RefCell<Vec<(Var, Leaf)>>,
}

fn var(name: &str) -> Var {
    name.parse().expect("a variable starts with `?`")
}

impl Match<'_> {
    fn number(&self, name: &str) -> f64 {
        language::number(self.egraph, self.subst[var(name)]).to_f64()
    }

    fn is(&self, name: &str, value: f64) -> bool {
        self.number(name) == value
    }

    fn dtype(&self, name: &str) -> Option<DType> {
        self.egraph[self.subst[var(name)]].data.map(|ty| ty.dtype)
    }

    /// Whether the scores `?x` are `f32` and the values `?v` have the 16-bit type `half`.
    fn attends(&self, half: DType) -> bool {
        self.dtype("?x") == Some(DType::F32) && self.dtype("?v") == Some(half)
    }

    /// Whether `?x` reshaped to `?s` has the same last axis.
    fn keeps_rows(&self) -> bool {
        self.shape("?x").last() == self.shape("?s").last()
    }

    /// The multiply-adds in each call of `(?a ?b) ?c` and of `?a (?b ?c)`, if both are products of floats.
    fn chain_costs(&self) -> Option<[Dim; 2]> {
        let [a, b, c] = ["?a", "?b", "?c"].map(|name| self.shape(name));
        // A right operand has the leading axes of the left, or none.
        if c.len() > b.len() || !matches!(self.dtype("?a")?, DType::F32 | DType::F64) {
            return None;
        }
        let is_constant =
            |name: &&str| self.egraph[self.subst[var(name)]].data.is_some_and(|it| it.is_constant);
        let count = |shape: &[Dim]| shape.iter().product::<Dim>();
        let product = |names: [&str; 2], work: Dim| {
            if names.iter().all(is_constant) { Dim::ZERO } else { work }
        };
        let (rows, middle, cols) = (count(&a[..a.len() - 1]), &b[b.len() - 1], &c[c.len() - 1]);
        Some([
            product(["?a", "?b"], count(a) * middle) + rows * middle * cols,
            product(["?b", "?c"], count(b) * cols) + count(a) * cols,
        ])
    }

    fn is_float(&self, name: &str) -> bool {
        language::number(self.egraph, self.subst[var(name)]).dtype().is_float()
    }

    /// Whether a number is `value`, as far as the type of the tensor `like` can tell.
    fn rounds_to(&self, name: &str, value: f64, like: &str) -> bool {
        let dtype = self.dtype(like).unwrap_or(DType::F64);
        let rounded = Scalar::float(dtype, value);
        let ulp = Scalar::from_bits(dtype, rounded.bits() + 1).to_f64() - rounded.to_f64();
        (self.number(name) - value).abs() <= 2.0 * ulp
    }

    fn shape(&self, name: &str) -> &[Dim] {
        language::shape(self.egraph, self.subst[var(name)])
    }

    fn order(&self, name: &str) -> &[usize] {
        language::order(self.egraph, self.subst[var(name)])
    }

    fn bind(&self, name: &str, leaf: Leaf) -> bool {
        self.bound.borrow_mut().push((var(name), leaf));
        true
    }
}

type Guard = fn(&Match<'_>) -> bool;

struct Guarded {
    guard: Guard,
    result: PatternAst<ENode>,
}

impl Applier<ENode, Tables> for Guarded {
    fn apply_one(
        &self,
        egraph: &mut EGraph,
        class: Id,
        subst: &Subst,
        _: Option<&PatternAst<ENode>>,
        _: Symbol,
    ) -> Vec<Id> {
        let found = Match { egraph, subst, bound: Default::default() };
        if !(self.guard)(&found) {
            return Vec::new();
        }
        let mut subst = subst.clone();
        for (name, leaf) in found.bound.into_inner() {
            subst.insert(name, language::add_leaf(egraph, leaf));
        }
        let result = egraph.add_instantiation(&self.result, &subst);
        egraph.union(class, result).then_some(class).into_iter().collect()
    }
}

/// Builds a rule. Only the last of `guards` is used, so that the macro can supply a default.
fn rule<const N: usize>(name: &str, from: &str, to: &str, guards: [Guard; N]) -> Rule {
    let parse = |text: &str| text.parse::<Pattern<ENode>>().expect("the rules are well formed");
    let applier = Guarded { guard: guards[N - 1], result: parse(to).ast };
    Rule::new(format!("{name}: {from}"), parse(from), applier).expect("the rules are well formed")
}
