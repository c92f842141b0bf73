//! Known facts about a graph's symbols and a kernel's indices, and simplification under them.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::{Atom, Cond, Dim, Index, Sym, Term};

/// A symbol's name and range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Unique among the symbols in scope.
    pub name: Arc<str>,
    /// The least value, if there is one.
    pub min: Option<i64>,
    /// The greatest value, if there is one.
    pub max: Option<i64>,
}

impl Symbol {
    /// The one of `symbols` that is called `name`, or else the only one whose name starts with it.
    pub fn find(symbols: &[Symbol], name: &str) -> Option<Sym> {
        let starting: Vec<usize> =
            (0..symbols.len()).filter(|&n| symbols[n].name.starts_with(name)).collect();
        let exact = starting.iter().find(|&&n| *symbols[n].name == *name);
        let only = starting.first().filter(|_| starting.len() == 1 && !name.is_empty());
        exact.or(only).map(|&n| Sym::new(n))
    }
}

/// Symbols, indices, and the conditions that are assumed of them. Clone it to enter a scope.
#[derive(Clone, Default)]
pub struct Facts {
    pub(super) symbols: Arc<Vec<Symbol>>,
    /// For each symbol, how many others are bound before it at run time.
    positions: Arc<Vec<usize>>,
    /// The position that a new symbol gets. Those from there on are not bound yet.
    next_position: usize,
    pub(super) extents: Vec<Dim>,
    /// Equations as rewrite rules on multiples of a term. `x % 8 == 0` is held as `8 * (x / 8) =>
    /// x`.
    equations: Vec<(Term, Dim)>,
    /// The assumptions that fit neither a range nor an equation.
    pub(super) assumed: Arc<Vec<Cond>>,
    /// Whether any assumption has mentioned an index.
    assumes_of_indices: bool,
    /// Memoised simplifications of atoms without indices, since shapes are simplified often and
    /// each time needs proofs. Clones share the memo until one assumes more about the symbols.
    simplified: Option<Memo>,
    /// Memoised simplifications of atoms with indices, valid until the next assumption. A quotient
    /// recurs in each remainder and each address that it is part of.
    indexed: Option<Memo>,
}

type Memo = Arc<Mutex<Known>>;

#[derive(Default)]
struct Known {
    atoms: FxHashMap<Atom, Dim>,
    /// Whether a proof was found.
    conditions: FxHashMap<Cond, bool>,
}

impl Facts {
    /// The symbols, indexed by [`Sym`].
    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    /// Adds a symbol, which is bound after those that are bound so far. Its name gets a number if it is
    /// taken. No other symbol changes its id.
    pub fn symbol(&mut self, name: &str, min: Option<i64>) -> Sym {
        let taken = |name: &str| self.symbols.iter().any(|symbol| *symbol.name == *name);
        let numbered = (self.symbols.len()..).map(|n| format!("{name}_{n}"));
        let name = std::iter::once(name.to_owned()).chain(numbered).find(|name| !taken(name));
        let name = name.expect("the numbers do not run out").into();
        Arc::make_mut(&mut self.symbols).push(Symbol { name, min, max: None });
        let positions = Arc::make_mut(&mut self.positions);
        positions
            .iter_mut()
            .filter(|later| **later >= self.next_position)
            .for_each(|later| *later += 1);
        positions.push(self.next_position);
        self.next_position += 1;
        (self.simplified, self.indexed) = (Some(Arc::default()), None);
        Sym::new(self.symbols.len() - 1)
    }

    /// How many symbols are bound before `sym` at run time.
    pub fn position(&self, sym: Sym) -> usize {
        self.positions.get(sym.get()).copied().unwrap_or(sym.get())
    }

    /// How many symbols must have been bound for `dim` to be evaluated.
    pub fn binds_needed(&self, dim: &Dim) -> usize {
        let mut count = 0;
        dim.visit(&mut |atom| {
            if let Atom::Sym(sym) = atom {
                count = count.max(self.position(*sym) + 1);
            }
        });
        count
    }

    /// Goes back to where only `count` symbols are bound, to follow a graph from its start.
    pub fn rewind_binds(&mut self, count: usize) {
        self.next_position = count;
    }

    /// Notes that at least `count` symbols are bound, so that a new one comes after them.
    pub fn advance_binds(&mut self, count: usize) {
        self.next_position = self.next_position.max(count);
    }

    /// Everything that is known of the symbols, as conditions.
    pub fn conditions(&self) -> Vec<Cond> {
        let open = |symbol: &Symbol| Symbol { min: None, max: None, ..symbol.clone() };
        self.learned_since(&Facts {
            symbols: Arc::new(self.symbols.iter().map(open).collect()),
            ..Facts::default()
        })
    }

    /// Adds an index that runs over `0..extent`.
    pub fn index(&mut self, extent: &Dim) -> Index {
        self.extents.push(extent.clone());
        self.indexed = Some(Arc::default());
        Index::new(self.extents.len() - 1)
    }

    /// Adds an index for each axis of `shape`. An axis of size 1 gets the constant 0.
    pub fn indices(&mut self, shape: &[Dim]) -> Vec<Dim> {
        let indices: Vec<Dim> = shape.iter().map(|size| self.index(size).into()).collect();
        indices.iter().map(|index| self.simplify(index)).collect()
    }

    /// A copy of these facts that also assumes `cond`.
    pub fn assuming(&self, cond: &Cond) -> Facts {
        let mut facts = self.clone();
        facts.assume(cond);
        facts
    }

    /// Takes `cond` as true from now on.
    pub fn assume(&mut self, cond: &Cond) {
        let cond = self.simplify_cond(cond);
        if let Cond::All(parts) = &cond {
            return parts.iter().for_each(|part| self.assume(part));
        }
        let of_symbols = !Dim::from(cond.clone()).has_indices();
        self.assumes_of_indices |= !of_symbols;
        self.simplified.take_if(|_| of_symbols);
        let (has_memo, equations) = (self.indexed.take().is_some(), self.equations.len());
        match &cond {
            Cond::Zero(dim) => self.assume_zero(dim),
            Cond::NonZero(dim) => self.assume_non_zero(dim),
            Cond::NonNegative(dim) => self.narrow(dim),
            Cond::Any(_) | Cond::All(_) => {}
        }
        // A new range or equation may simplify earlier assumptions, and they may simplify the new fact.
        let kept = if let Cond::Any(_) = cond { self.assumed.len() } else { 0 };
        let (revisited, new_equations) =
            (Arc::make_mut(&mut self.assumed).split_off(kept), &self.equations[equations..]);
        let earlier = revisited.len();
        for (position, mut cond) in revisited.into_iter().chain([cond]).enumerate() {
            let mut is_affected = position == earlier;
            for (lead, _) in new_equations {
                cond.visit(&mut |atom| is_affected |= lead.factors.contains(atom));
            }
            if is_affected {
                cond = cond.map(&mut |dim| self.rewrite(dim.substitute(&|atom| self.value(atom))));
            }
            let by_range = matches!(&cond, Cond::NonNegative(dim) if self.range(dim).0 >= 0);
            if cond != Cond::TRUE && !by_range {
                Arc::make_mut(&mut self.assumed).push(cond);
            }
        }
        if of_symbols {
            self.simplified = Some(Arc::default());
        }
        self.indexed = has_memo.then(Arc::default);
    }

    /// Whether something that was assumed has since been found false.
    pub fn is_contradictory(&self) -> bool {
        self.assumed.contains(&Cond::FALSE)
    }

    /// What these facts hold that `earlier` ones, of the same symbols, did not.
    pub fn learned_since(&self, earlier: &Facts) -> Vec<Cond> {
        let mut learned = Vec::new();
        for (position, (now, then)) in self.symbols.iter().zip(&*earlier.symbols).enumerate() {
            let sym = Dim::from(Sym::new(position));
            learned.extend(now.min.filter(|_| now.min != then.min).map(|min| sym.ge(min)));
            learned.extend(now.max.filter(|_| now.max != then.max).map(|max| sym.le(max)));
        }
        let equations = self.equations.iter().skip(earlier.equations.len());
        learned.extend(equations.map(|(lead, rest)| rest.equals(lead.clone())));
        let kept = self.assumed.iter().zip(&*earlier.assumed).take_while(|(now, then)| now == then);
        let later = &self.assumed[kept.count()..];
        learned.extend(later.iter().filter(|cond| !earlier.assumed.contains(cond)).cloned());
        learned
    }

    /// The value that a symbol is known to equal, if any.
    fn value(&self, atom: &Atom) -> Option<Dim> {
        let Atom::Sym(_) = atom else { return None };
        Some(self.rewrite(atom.clone().into()))
    }

    fn assume_zero(&mut self, dim: &Dim) {
        // The term that is bound last is rewritten in terms of those bound earlier, so that a shape
        // never comes to depend on a symbol that is not yet bound.
        let weight = |term: &&Term| {
            let dim = Dim::from((*term).clone());
            (dim.has_indices(), self.binds_needed(&dim), dim.size())
        };
        let Some(lead) = dim.terms().iter().max_by_key(weight) else { return };
        let rest = Dim::from(lead.clone()) - dim;
        if !rest.mentions(|atom| lead.factors.contains(atom)) {
            self.equations.push((lead.clone(), rest.clone()));
        }
        // The symbol's range now constrains the expression that replaces it.
        if let ([Atom::Sym(sym)], 1 | -1) = (&lead.factors[..], lead.coefficient) {
            let Symbol { min, max, .. } = self.symbols[sym.get()];
            let value = rest * lead.coefficient;
            let bounds = [min.map(|min| value.ge(min)), max.map(|max| value.le(max))];
            self.assume(&Cond::all(bounds.into_iter().flatten()));
        }
    }

    fn assume_non_zero(&mut self, dim: &Dim) {
        match (dim.terms(), dim.offset()) {
            ([product], 0) if product.factors.len() > 1 => {
                for factor in product.factors.iter() {
                    self.assume(&Dim::from(factor.clone()).differs(0));
                }
            }
            _ if self.proves(&dim.ge(0)) => self.assume(&dim.ge(1)),
            _ if self.proves(&dim.le(0)) => self.assume(&dim.le(-1)),
            _ => {}
        }
    }

    /// Tightens the range of a single atom, given `dim >= 0`.
    fn narrow(&mut self, dim: &Dim) {
        let [Term { factors, coefficient: sign @ (1 | -1) }] = dim.terms() else { return };
        let Some(bound) = dim.offset().checked_mul(-sign) else { return };
        match (&factors[..], *sign > 0) {
            ([Atom::Sym(sym)], lower) => {
                let symbol = &mut Arc::make_mut(&mut self.symbols)[sym.get()];
                *if lower { &mut symbol.min } else { &mut symbol.max } = Some(bound);
                if symbol.min == symbol.max {
                    let term = Term { factors: factors.clone(), coefficient: 1 };
                    self.equations.push((term, bound.into()));
                }
            }
            ([Atom::Div(a, b)], true) if b.as_const().is_some() => self.assume(&a.ge(b * bound)),
            ([Atom::Div(a, b)], false) if b.as_const().is_some() => {
                self.assume(&a.lt(b * bound + b));
            }
            ([Atom::Max(a, b)], true) if b.as_const().is_some_and(|b| b < bound) => {
                self.assume(&a.ge(bound))
            }
            ([Atom::Min(a, b)], true) => self.assume(&(a.ge(bound) & b.ge(bound))),
            ([Atom::Max(a, b)], false) => self.assume(&(a.le(bound) & b.le(bound))),
            _ => {}
        }
    }

    /// Applies the equations to the terms of `dim`, but not within its atoms.
    fn rewrite(&self, mut dim: Dim) -> Dim {
        // Equations between products can chase each other, so their use is limited.
        for _ in 0..4 * self.equations.len() {
            let step = self.equations.iter().find_map(|(lead, rest)| {
                let multiple = dim.terms().iter().find_map(|term| term.over(lead))?;
                Some((rest - lead.clone()) * multiple)
            });
            match step.map(|step| &dim + step) {
                Some(next) if !next.is_undefined() => dim = next,
                _ => break,
            }
        }
        dim
    }

    /// A dim that equals `dim` wherever the facts hold and `dim` has a value.
    pub fn simplify(&self, dim: &Dim) -> Dim {
        let mut dim = dim.clone();
        if dim.terms().is_empty() {
            return dim;
        }
        // An equation's result may hold atoms that later facts simplify.
        for _ in 0..4 {
            let parts = dim.map_atoms(|atom| self.simplify_atom(atom));
            dim = self.rewrite(parts.clone());
            if dim == parts {
                break;
            }
        }
        dim
    }

    /// [`Facts::simplify`] for each of `dims`.
    pub fn simplify_all(&self, dims: &[Dim]) -> Vec<Dim> {
        dims.iter().map(|dim| self.simplify(dim)).collect()
    }

    fn simplify_atom(&self, atom: &Atom) -> Dim {
        let has_indices = atom.has_indices();
        let memo = if has_indices { &self.indexed } else { &self.simplified };
        let (Some(known), false) = (memo, matches!(atom, Atom::Sym(_) | Atom::Index(_))) else {
            return self.work_out(atom);
        };
        let known = || known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(dim) = known().atoms.get(atom) {
            return dim.clone();
        }
        let dim = if has_indices || !self.assumes_of_indices {
            self.work_out(atom)
        } else {
            self.of_symbols().work_out(atom)
        };
        known().atoms.insert(atom.clone(), dim.clone());
        dim
    }

    /// These facts without the indices, so that one scope's assumptions about them do not reach
    /// another.
    fn of_symbols(&self) -> Facts {
        let mut outer = Facts { indexed: None, assumes_of_indices: false, ..self.clone() };
        Arc::make_mut(&mut outer.assumed).retain(|cond| !Dim::from(cond.clone()).has_indices());
        outer.equations.retain(|(lead, rest)| !(rest - lead.clone()).has_indices());
        outer
    }

    fn work_out(&self, atom: &Atom) -> Dim {
        match atom {
            Atom::Index(index) if self.extents.get(index.get()) == Some(&Dim::ONE) => Dim::ZERO,
            Atom::Sym(_) | Atom::Index(_) => atom.clone().into(),
            Atom::Div(a, b) => {
                let quotient = self.simplify(a).floor_div(self.simplify(b));
                quotient.map_atoms(|atom| match atom {
                    Atom::Div(a, b) => self.quotient(a, b).unwrap_or_else(|| atom.clone().into()),
                    other => other.clone().into(),
                })
            }
            Atom::Min(a, b) | Atom::Max(a, b) => {
                let (a, b) = (self.simplify(a), self.simplify(b));
                let ordered = [(&a, &b), (&b, &a)].into_iter().find(|(x, y)| self.holds(&x.le(*y)));
                match (ordered, matches!(atom, Atom::Min(..))) {
                    (Some((low, _)), true) => low.clone(),
                    (Some((_, high)), false) => high.clone(),
                    (None, true) => a.without_inner_clamp(&b, true).min(b),
                    (None, false) => a.without_inner_clamp(&b, false).max(b),
                }
            }
            Atom::Select(cond, a, b) => {
                let cond = self.simplify_cond(cond);
                match cond.as_const() {
                    Some(holds) => self.simplify(if holds { a } else { b }),
                    None => Dim::select(cond, self.simplify(a), self.simplify(b)),
                }
            }
        }
    }

    /// A simpler form of `a / b`, found from the range of `a`.
    fn quotient(&self, a: &Dim, b: &Dim) -> Option<Dim> {
        if let Some(divisor) = b.as_const() {
            let (low, high) = self.range(a);
            let low = low.div_euclid(divisor.into());
            if low == high.div_euclid(divisor.into()) {
                return i64::try_from(low).ok().map(Dim::from);
            }
        }
        if self.holds(&a.within(b)) {
            return Some(Dim::ZERO);
        }
        // (g*x + r) / (g*c) is x / c when r lies within g and c is positive.
        let [divisor] = &b.all_terms()[..] else { return None };
        let mut factors: Vec<Term> = a.terms().iter().map(|term| term.common(divisor)).collect();
        factors.sort_by_key(|term| std::cmp::Reverse((term.factors.len(), term.coefficient)));
        factors.dedup();
        factors.into_iter().map(Dim::from).filter(|g| *g != 1 && g != b).find_map(|g| {
            let (mut whole, mut rest) = a.multiples_of(&g);
            if let Some(g) = g.as_const() {
                let carry = rest.offset().div_euclid(g);
                (whole, rest) = (whole + carry, rest - Dim::from(carry) * g);
            }
            let smaller = b.exactly_over(&g).filter(|c| self.holds(&c.ge(0)))?;
            self.holds(&rest.within(&g)).then(|| self.simplify(&whole.floor_div(smaller)))
        })
    }

    /// A condition that agrees with `cond` wherever the facts hold: a constant, if provable.
    pub fn simplify_cond(&self, cond: &Cond) -> Cond {
        let cond = self.with_simple_parts(cond);
        if cond.as_const().is_some() {
            cond
        } else if self.is_proved(&cond) {
            Cond::TRUE
        } else if self.is_proved(&!cond.clone()) {
            Cond::FALSE
        } else {
            cond
        }
    }

    fn with_simple_parts(&self, cond: &Cond) -> Cond {
        match cond {
            Cond::All(parts) => Cond::all(parts.iter().map(|part| self.simplify_cond(part))),
            Cond::Any(parts) => Cond::any(parts.iter().map(|part| self.simplify_cond(part))),
            Cond::Zero(dim) | Cond::NonZero(dim) | Cond::NonNegative(dim) => {
                match self.simplify(dim) {
                    same if same == *dim => cond.clone(),
                    simpler => cond.map(&mut |_| simpler.clone()),
                }
            }
        }
    }

    /// [`Facts::holds`], memoised. The parts of a conjunction or a disjunction are asked about again and again.
    pub(super) fn is_proved(&self, cond: &Cond) -> bool {
        let (Cond::Zero(dim) | Cond::NonZero(dim) | Cond::NonNegative(dim)) = cond else {
            return self.holds(cond);
        };
        let memo = if self.assumes_of_indices || dim.has_indices() {
            &self.indexed
        } else {
            &self.simplified
        };
        let Some(known) = memo.as_ref().filter(|_| dim.size() > 2) else { return self.holds(cond) };
        let known = || known.lock().unwrap_or_else(PoisonError::into_inner);
        let found = known().conditions.get(cond).copied();
        found.unwrap_or_else(|| {
            let holds = self.holds(cond);
            known().conditions.insert(cond.clone(), holds);
            holds
        })
    }

    /// Whether `cond` follows from the facts. `false` means only that no proof was found.
    pub fn proves(&self, cond: &Cond) -> bool {
        self.assumed.contains(cond) || self.is_proved(&self.with_simple_parts(cond))
    }

    /// Whether `a == b` follows from the facts.
    pub fn same(&self, a: &Dim, b: &Dim) -> bool {
        a == b || self.proves(&a.equals(b))
    }

    /// Whether two shapes are provably equal.
    pub fn same_shape(&self, a: &[Dim], b: &[Dim]) -> bool {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| self.same(a, b))
    }
}
