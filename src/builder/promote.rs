//! NumPy's rules for the types of operands and results.

use anyshape_core::{Class, DType, Dim, Scalar};
use anyshape_graph::Expr;

/// An operand during type promotion: a typed element, or a number that has no type yet.
#[derive(Clone)]
pub enum Typed {
    Element(Expr, DType),
    Int(i128),
    Float(f64),
    /// An `i64`, except that it takes the type of a float beside it.
    Size(Dim),
}

/// The smallest type that holds the values of both, or `f64` if none does.
pub fn promote(a: DType, b: DType) -> DType {
    use Class::{Bool, Float, Signed, Unsigned};
    let at_least = |types: &[DType], size| {
        types.iter().copied().find(|dtype| dtype.size() >= size).unwrap_or(DType::F64)
    };
    match (a.class(), b.class()) {
        _ if a == b => a,
        _ if a.is_narrow() => promote(a.widened(), b),
        _ if b.is_narrow() => promote(a, b.widened()),
        (_, Bool) => a,
        (Float, Float) if a.size() == b.size() => DType::F32,
        (ours, theirs) if ours == theirs => std::cmp::max_by_key(a, b, |dtype| dtype.size()),
        (Signed, Unsigned) => at_least(&[a, DType::I16, DType::I32, DType::I64], 2 * b.size()),
        (Float, _) => at_least(&[a, DType::F32], 2 * b.size()),
        _ => promote(b, a),
    }
}

/// The type that `operands` are converted to. Numbers give way to elements of their own kind.
pub fn common(operands: &[Typed], float: DType) -> DType {
    let elements = operands.iter().filter_map(Typed::own_type).fold(DType::Bool, promote);
    let has = |kind: fn(&Typed) -> bool| operands.iter().any(kind);
    match elements {
        _ if elements.is_float() => elements,
        _ if has(|x| matches!(x, Typed::Float(_))) => float,
        _ if has(|x| matches!(x, Typed::Size(_))) => promote(elements, DType::I64),
        DType::Bool if has(|x| matches!(x, Typed::Int(_))) => DType::I64,
        _ => elements,
    }
}

/// The type of a sum or product of many `dtype`s.
pub fn accumulated(dtype: DType) -> DType {
    match dtype.class() {
        Class::Float => dtype,
        Class::Unsigned => DType::U64,
        Class::Signed | Class::Bool => DType::I64,
    }
}

impl Typed {
    pub fn own_type(&self) -> Option<DType> {
        if let Typed::Element(_, dtype) = self { Some(*dtype) } else { None }
    }

    /// Its type when no other operand decides it.
    pub fn dtype(&self, float: DType) -> DType {
        common(std::slice::from_ref(self), float)
    }

    /// Converts it to the type `to`. It is an error if this is a number that `to` cannot hold.
    pub fn cast(&self, to: DType) -> Result<Expr, String> {
        Ok(match self {
            Typed::Element(expr, dtype) if *dtype == to => expr.clone(),
            Typed::Element(expr, _) => expr.clone().cast(to),
            Typed::Size(size) => Typed::Element(Expr::Dim(size.clone()), DType::I64).cast(to)?,
            Typed::Float(number) => Expr::Const(Scalar::float(to, *number)),
            &Typed::Int(number) if to.is_int() && Scalar::int(to, number).to_int() != number => {
                return Err(format!("{number} does not fit {to}"));
            }
            Typed::Int(number) => Expr::Const(Scalar::int(to, *number)),
        })
    }
}
