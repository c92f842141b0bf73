//! Dims and conditions as text, in the syntax that the graph's parser reads.

use std::fmt::{self, Display, Formatter};

use super::{Atom, Cond, Dim, Symbol, Term};

/// Gives symbols their names when printing.
#[derive(Clone, Copy)]
pub struct Names<'a>(pub &'a [Symbol]);

/// Something to print, with the names of its symbols.
pub struct Named<'a, T: ?Sized>(pub Names<'a>, pub &'a T);

impl<'a> Names<'a> {
    /// Wraps `item` so that it displays with these symbol names.
    pub fn show<T: ?Sized>(self, item: &'a T) -> Named<'a, T> {
        Named(self, item)
    }

    /// Whether the text form reads `name` as a symbol without quotes. `i0`, `i1`... are indices.
    pub fn is_plain(name: &str) -> bool {
        let index = name.strip_prefix('i').is_some_and(|digits| digits.parse::<u32>().is_ok());
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !index
            && !["min", "max", "select", "and", "or", "true", "false", "undefined"].contains(&name)
    }
}

impl Display for Named<'_, Dim> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Named(names, dim) = *self;
        if dim.is_undefined() {
            return f.write_str("undefined");
        }
        let constant = Term::constant(dim.offset());
        let mut terms: Vec<&Term> = dim.terms().iter().collect();
        if constant.coefficient != 0 || terms.is_empty() {
            terms.push(&constant);
        }
        terms.sort_by_key(|term| term.coefficient < 0);
        for (position, Term { factors, coefficient }) in terms.into_iter().enumerate() {
            f.write_str(match (position, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let mut parts = Vec::new();
            if coefficient.unsigned_abs() != 1 || factors.is_empty() {
                parts.push(coefficient.unsigned_abs().to_string());
            }
            let alone = factors.len() + parts.len() == 1 && (position > 0 || *coefficient > 0);
            parts.extend(factors.iter().map(|atom| match atom {
                Atom::Div(..) if !alone => format!("({})", names.show(atom)),
                _ => names.show(atom).to_string(),
            }));
            f.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl Display for Named<'_, Atom> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Named(names, atom) = *self;
        let operand = |dim: &Dim| match dim.as_atom() {
            Some(Atom::Div(..)) => format!("({})", names.show(dim)),
            None if dim.as_const().is_none() => format!("({})", names.show(dim)),
            _ => names.show(dim).to_string(),
        };
        match atom {
            Atom::Sym(sym) => match names.0.get(sym.get()) {
                Some(symbol) if Names::is_plain(&symbol.name) => f.write_str(&symbol.name),
                Some(symbol) => write!(f, "{:?}", symbol.name),
                None => write!(f, "s{}", sym.get()),
            },
            Atom::Index(index) => write!(f, "i{}", index.get()),
            Atom::Div(a, b) => write!(f, "{}/{}", operand(a), operand(b)),
            Atom::Min(a, b) => write!(f, "min({}, {})", names.show(a), names.show(b)),
            Atom::Max(a, b) => write!(f, "max({}, {})", names.show(a), names.show(b)),
            Atom::Select(cond, a, b) => {
                write!(f, "select({}, {}, {})", names.show(cond), names.show(a), names.show(b))
            }
        }
    }
}

impl Display for Named<'_, Cond> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Named(names, cond) = *self;
        let mut sides = |dim: &Dim, relation: &str, reversed: &str| {
            let terms = dim.all_terms();
            let positive = terms.iter().filter(|term| term.coefficient > 0).cloned();
            let left = Dim::from_terms(positive.collect());
            let right = &left - dim;
            if left.as_const().is_some() {
                write!(f, "{} {reversed} {}", names.show(&right), names.show(&left))
            } else {
                write!(f, "{} {relation} {}", names.show(&left), names.show(&right))
            }
        };
        match cond {
            Cond::Zero(dim) => sides(dim, "==", "=="),
            Cond::NonZero(dim) => sides(dim, "!=", "!="),
            Cond::NonNegative(dim) => sides(dim, ">=", "<="),
            Cond::All(parts) | Cond::Any(parts) if parts.is_empty() => {
                write!(f, "{}", matches!(cond, Cond::All(_)))
            }
            Cond::All(parts) | Cond::Any(parts) => {
                let parts = parts.iter().map(|part| match part {
                    Cond::All(_) | Cond::Any(_) => format!("{{{}}}", names.show(part)),
                    _ => names.show(part).to_string(),
                });
                let word = if matches!(cond, Cond::All(_)) { " and " } else { " or " };
                f.write_str(&parts.collect::<Vec<_>>().join(word))
            }
        }
    }
}

impl Display for Named<'_, [Dim]> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.1.iter().map(|dim| self.0.show(dim).to_string()).collect();
        write!(f, "[{}]", dims.join(", "))
    }
}

impl Display for Named<'_, Vec<Dim>> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.show(self.1.as_slice()).fmt(f)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Names(&[]).show(self).fmt(f)
    }
}

impl fmt::Debug for Cond {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Names(&[]).show(self).fmt(f)
    }
}
