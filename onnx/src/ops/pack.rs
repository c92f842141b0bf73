//! Pack and Unpack, which store small integers in a bit stream.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[one("Pack", 29, pack), one("Unpack", 29, unpack)];

/// The format of the stream: groups of `digits` integers make a number in base `radix`, which is
/// stored in `width` bits.
struct Format {
    radix: i64,
    digits: i64,
    width: i64,
}

impl Format {
    fn new(n: &Node) -> Result<Self> {
        let (radix, digits) = match (n.int("bits"), n.int("radix"), n.int("group_size")) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(digits @ 1..=62)) => (radix, digits),
            _ => invalid!("it needs `bits` from 1 to 8, or else `radix` and `group_size`"),
        };
        let Some(end) = i64::checked_pow(radix, digits as u32) else {
            invalid!("a group does not fit in 63 bits")
        };
        Ok(Self { radix, digits, width: i64::from((end - 1).ilog2()) + 1 })
    }

    /// The value of each place in a group.
    fn powers(&self, g: &mut Graph) -> Result<NodeId> {
        let powers: Vec<i64> = (0..self.digits).map(|place| self.radix.pow(place as u32)).collect();
        Ok(g.constant(Tensor::new(&[powers.len()], &powers)?))
    }

    fn words(&self, count: &Dim, word: i64) -> Dim {
        (count.ceil_div(self.digits) * self.width).ceil_div(word)
    }
}

fn word_bits(dtype: DType) -> Result<i64> {
    ensure!([DType::U8, DType::U32].contains(&dtype), "words must be u8 or u32, not {dtype}");
    Ok(8 * dtype.size() as i64)
}

/// Reads an axis as a stream of `from` bits for each element, and cuts that into `count` numbers
/// of `to` bits. Bits beyond the end are 0.
fn repack_bits(
    g: &mut Graph,
    x: NodeId,
    axis: usize,
    [from, to]: [i64; 2],
    count: Dim,
) -> Result<NodeId> {
    let (shape, number) = (g.shape(x), |value: i64| Expr::Const(value.into()));
    Ok(g.compute(&replaced(&shape, axis, count), |s, i| {
        s.reduce(Binary::Or, &to.into(), |place| {
            let position = &i[axis] * to + &place;
            let source = position.floor_div(from);
            let value = s.load(x, replaced(i, axis, source.clone())).cast(DType::I64);
            let bit = Expr::map(Binary::Shr, [value, Expr::Dim(position.modulo(from))]);
            let bit = Expr::map(Binary::And, [bit, number(1)]);
            let bit = Expr::map(Binary::Shl, [bit, Expr::Dim(place)]);
            Expr::choose(source.lt(&shape[axis]), bit, number(0))
        })
    })?)
}

fn pack(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, format) = (n.input(0)?, Format::new(n)?);
    let (axis, shape) = (n.axis(g, -1, g.rank(x))?, g.shape(x));
    let (dtype, powers) = (n.dtype("output_type")?.unwrap_or(DType::U8), format.powers(g)?);
    let groups =
        g.compute(&replaced(&shape, axis, shape[axis].ceil_div(format.digits)), |s, i| {
            s.reduce(Binary::Add, &format.digits.into(), |place| {
                let source = &i[axis] * format.digits + &place;
                let digit = s.load(x, replaced(i, axis, source.clone())).cast(DType::I64);
                let value = digit * s.load(powers, [place]);
                Expr::choose(source.lt(&shape[axis]), value, Expr::Const(0i64.into()))
            })
        })?;
    let word = word_bits(dtype)?;
    let words =
        repack_bits(g, groups, axis, [format.width, word], format.words(&shape[axis], word))?;
    Ok(g.cast(words, dtype)?)
}

fn unpack(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let ([x, count], format) = (n.inputs()?, Format::new(n)?);
    let (axis, shape) = (n.axis(g, -1, g.rank(x))?, g.shape(x));
    let (count, word) = (g.size_from(count, "count")?, word_bits(g.dtype(x))?);
    let fits = count.ge(0) & shape[axis].equals(format.words(&count, word));
    g.need(fits, "its words do not hold that many codes")?;
    let groups = repack_bits(g, x, axis, [word, format.width], count.ceil_div(format.digits))?;
    let powers = format.powers(g)?;
    Ok(g.compute(&replaced(&shape, axis, count), |s, i| {
        let group = s.load(groups, replaced(i, axis, i[axis].floor_div(format.digits)));
        let shifted = group / s.load(powers, [i[axis].modulo(format.digits)]);
        Expr::map(Binary::Rem, [shifted, Expr::Const(format.radix.into())]).cast(DType::U8)
    })?)
}
