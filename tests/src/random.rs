//! Random graphs over symbolic sizes, biased towards what gets rewritten and fused.

use anyshape_ir::graph::{Elementwise, Expr, Graph, NodeId, Op, Result, TensorType};
use anyshape_ir::scalar::{Binary, Compare, Func, Unary};
use anyshape_ir::{DType, Dim, Scalar};
use fastrand::Rng;

/// 0, 1, and either side of the edges of vectors, register tiles and panels.
pub const EDGES: &[i64] =
    &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16, 17, 31, 32, 33, 63, 64, 65];

/// A graph that is valid for all values of its three symbols.
pub fn graph(seed: u64) -> Graph {
    let mut maker = Maker {
        graph: Graph::new(),
        random: Rng::with_seed(seed),
        sizes: Vec::new(),
        values: Vec::new(),
    };
    maker.sizes = ["a", "b", "c"].map(|name| maker.graph.symbol(name).into()).to_vec();
    let binder = maker.graph.input("x", TensorType::new(DType::F32, maker.sizes.clone()));
    maker.values.push(Made { id: binder, exact: true });
    for _ in 0..maker.random.usize(3..16) {
        // A step that would need a guard, or that makes tensors too large to interpret, is undone.
        let before = maker.graph.clone();
        match maker.step() {
            Ok(made) if maker.graph.guards().is_empty() && maker.is_small(made.id) => {
                maker.values.push(made)
            }
            _ => maker.graph = before,
        }
    }
    let (last, other) = (maker.values[maker.values.len() - 1], maker.pick());
    maker.graph.output("last", last.id);
    maker.graph.output("other", other.id);
    maker.graph
}

/// Values for the symbols of [`graph`], from [`EDGES`], whose product is modest.
pub fn sizes(random: &mut Rng) -> [i64; 3] {
    let mut sizes = [EDGES.len(), 16, 4].map(|count| EDGES[random.usize(..count)]);
    random.shuffle(&mut sizes);
    sizes
}

/// An `f32` node.
#[derive(Clone, Copy)]
struct Made {
    id: NodeId,
    /// Whether compiled code gives the interpreter's bits, so that a comparison cannot flip.
    exact: bool,
}

struct Maker {
    graph: Graph,
    random: Rng,
    sizes: Vec<Dim>,
    values: Vec<Made>,
}

impl Maker {
    fn is_small(&self, id: NodeId) -> bool {
        let count =
            |syms: [i64; 3]| self.graph.ty(id).count().eval(anyshape_ir::dim::Env::new(&syms));
        let worst = [[65, 17, 3], [17, 3, 65], [3, 65, 17], [17, 65, 3], [65, 3, 17], [3, 17, 65]];
        (1..=5).contains(&self.graph.rank(id))
            && worst.into_iter().all(|syms| count(syms) < Some(80_000))
    }

    fn choose<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    /// Mostly the latest value, which makes chains.
    fn pick(&mut self) -> Made {
        let latest = self.values.len() - 1;
        self.values[if self.random.u8(..4) > 0 { latest } else { self.random.usize(..=latest) }]
    }

    fn size(&mut self) -> Dim {
        if self.random.bool() {
            self.choose(&self.sizes.clone())
        } else {
            self.choose(&EDGES[1..]).into()
        }
    }

    /// A new input, or sometimes a constant.
    fn fresh(&mut self, shape: &[Dim]) -> NodeId {
        let ty = TensorType::new(DType::F32, shape);
        match ty.fixed_shape().filter(|_| self.random.u8(..4) > 0) {
            Some(shape) => self.graph.constant(crate::seeded(DType::F32, &shape, &mut self.random)),
            None => self.graph.input(&format!("x{}", self.graph.inputs().len()), ty),
        }
    }

    /// A tensor that broadcasts to `shape`: an earlier value if there is one, or a new one.
    fn partner(&mut self, shape: &[Dim]) -> Made {
        let same: Vec<Made> =
            self.values.iter().copied().filter(|made| self.graph.shape(made.id) == shape).collect();
        if !same.is_empty() && self.random.bool() {
            return self.choose(&same);
        }
        let trailing = &shape[self.random.usize(..=shape.len())..];
        let shape: Vec<Dim> = trailing
            .iter()
            .map(|size| if self.random.u8(..4) == 0 { Dim::ONE } else { size.clone() })
            .collect();
        Made { id: self.fresh(&shape), exact: true }
    }

    /// A new matrix or stack of them, sometimes stored the other way round.
    fn matrices(&mut self, batch: &[Dim], rows: &Dim, cols: &Dim) -> Result<NodeId> {
        if self.random.bool() {
            return Ok(self.fresh(&[batch, &[rows.clone(), cols.clone()]].concat()));
        }
        let stored = self.fresh(&[batch, &[cols.clone(), rows.clone()]].concat());
        let order: Vec<usize> = (0..batch.len()).chain([batch.len() + 1, batch.len()]).collect();
        self.graph.transpose(stored, &order)
    }

    fn step(&mut self) -> Result<Made> {
        let x = self.pick();
        let moved = |id| Made { id, ..x };
        let rounded = |id| Made { id, exact: false };
        Ok(match self.random.u8(..20) {
            0..=5 => self.elementwise(x)?,
            6..=12 => moved(self.movement(x)?),
            13 | 14 => rounded(self.reduction(x.id)?),
            15 if x.exact => moved(self.by_order(x.id)?),
            _ => rounded(self.product(x.id)?),
        })
    }

    fn elementwise(&mut self, x: Made) -> Result<Made> {
        let y = self.partner(&self.graph.shape(x.id));
        let exact = x.exact && y.exact;
        let id = match self.random.u8(..8) {
            0 => {
                let func = self.choose(&[Func::Tanh, Func::Gelu, Func::Sigmoid, Func::Erf]);
                return Ok(Made { id: self.graph.map(func, &[x.id])?, exact: false });
            }
            1 => {
                let op = self.choose(&[
                    Unary::Neg,
                    Unary::Abs,
                    if x.exact { Unary::Floor } else { Unary::Neg },
                ]);
                self.graph.map(op, &[x.id])?
            }
            2 if exact => {
                let less = self.graph.map(Compare::Lt, &[x.id, y.id])?;
                self.graph.select(less, y.id, x.id)?
            }
            3 if x.exact => {
                let dtype =
                    self.choose(&[DType::F16, DType::BF16, DType::F64, DType::I8, DType::I64]);
                let there = self.graph.cast(x.id, dtype)?;
                let doubled = self.graph.map(Binary::Add, &[there, there])?;
                self.graph.map(Elementwise::Cast(DType::F32), &[doubled])?
            }
            _ => {
                let op =
                    self.choose(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Max, Binary::Min]);
                self.graph.map(op, &[x.id, y.id])?
            }
        };
        Ok(Made { id, exact })
    }

    fn movement(&mut self, Made { id: x, .. }: Made) -> Result<NodeId> {
        let mut shape = self.graph.shape(x);
        let (rank, axis) = (shape.len(), self.random.usize(..shape.len()));
        match self.random.u8(..9) {
            0 | 1 => {
                let mut order: Vec<usize> = (0..rank).collect();
                self.random.shuffle(&mut order);
                self.graph.transpose(x, &order)
            }
            2 | 3 => {
                // Two axes are joined, and perhaps split again the other way round.
                let pair: Vec<Dim> = shape.drain(axis..(axis + 2).min(rank)).rev().collect();
                shape.splice(
                    axis..axis,
                    if self.random.bool() { vec![pair.iter().product()] } else { pair },
                );
                self.graph.reshape(x, &shape)
            }
            4 => {
                let [start, end] = [(); 2]
                    .map(|()| Dim::from(self.choose(&[0, 1, 2, -1, -3, 20, i64::MAX, i64::MIN])));
                let step = self.choose(&[1, 1, 2, -1]).into();
                self.graph.slice(x, axis, [&start, &end, &step])
            }
            5 => {
                let (mut before, value) = (vec![Dim::ZERO; rank], self.graph.scalar(0.5f32.into()));
                before[axis] = self.random.i64(0..3).into();
                shape[axis] = &shape[axis] + &before[axis] + self.random.i64(0..3);
                self.graph.add(Op::Pad { before, shape }, &[x, value])
            }
            6 => {
                shape[axis] = self.size();
                let mut parts = [x, self.fresh(&shape), x];
                self.random.shuffle(&mut parts);
                self.graph.add(Op::Concat(axis), &parts[self.random.usize(..2)..])
            }
            7 => {
                shape.insert(axis, Dim::ONE);
                let opened = self.graph.reshape(x, &shape)?;
                shape[axis] = self.size();
                self.graph.broadcast(opened, &shape)
            }
            _ => {
                let (table, indices) = self.with_indices(x, axis)?;
                self.graph.gather(table, axis, indices)
            }
        }
    }

    /// `x` with five more elements along `axis`, and a new input of indices that are thus in range.
    fn with_indices(&mut self, x: NodeId, axis: usize) -> Result<(NodeId, NodeId)> {
        let mut shape = self.graph.shape(x);
        shape[axis] = 5.into();
        let (more, ty) = (self.fresh(&shape), TensorType::new(DType::I64, [self.size()]));
        let indices = self.graph.input(&format!("x{}", self.graph.inputs().len()), ty);
        let two = self.graph.scalar(2i64.into());
        Ok((
            self.graph.add(Op::Concat(axis), &[x, more])?,
            self.graph.map(Binary::Sub, &[indices, two])?,
        ))
    }

    fn reduction(&mut self, x: NodeId) -> Result<NodeId> {
        let rank = self.graph.rank(x);
        let (axis, center) = (self.random.usize(..rank), self.random.bool());
        let axes: Vec<usize> =
            (0..rank).filter(|&other| other == axis || self.random.u8(..4) == 0).collect();
        let reduced = match self.random.u8(..6) {
            0 => self.graph.add(Op::Reduce(Binary::Add, axes), &[x])?,
            1 => self.graph.add(Op::Reduce(Binary::Max, axes), &[x])?,
            2 => self.graph.add(Op::Mean(axes), &[x])?,
            3 => self.graph.along(axis, Op::Scan(Binary::Add), x)?,
            4 => return self.graph.along(axis, Op::Softmax, x),
            _ => return self.graph.along(axis, Op::Norm { center, epsilon: 0.5f32.into() }, x),
        };
        self.bounded(reduced)
    }

    /// Keeps later errors from being magnified.
    fn bounded(&mut self, x: NodeId) -> Result<NodeId> {
        let factor = self.graph.scalar(0.125f32.into());
        let scaled = self.graph.map(Binary::Mul, &[x, factor])?;
        self.graph.map(Func::Tanh, &[scaled])
    }

    fn by_order(&mut self, x: NodeId) -> Result<NodeId> {
        if self.random.bool() {
            let (axis, descending) = (self.random.usize(..self.graph.rank(x)), self.random.bool());
            let order = self.graph.along(axis, Op::Sort { descending }, x)?;
            return self.graph.cast(order, DType::F32);
        }
        let (data, indices) = self.with_indices(x, 0)?;
        let count = self.graph.shape(indices).remove(0);
        let updates =
            self.fresh(&[std::slice::from_ref(&count), &self.graph.shape(x)[1..]].concat());
        let (indices, combine) = (
            self.graph.reshape(indices, &[count, Dim::ONE])?,
            self.choose(&[None, Some(Binary::Add)]),
        );
        self.graph.add(Op::Scatter(combine), &[data, indices, updates])
    }

    /// A matmul, an attention, or a sliding window.
    fn product(&mut self, x: NodeId) -> Result<NodeId> {
        let (shape, cols) = (self.graph.shape(x), self.size());
        let [batch @ .., rows, depth] = &shape[..] else {
            return Err(self.graph.error("not a matrix"));
        };
        let product = match self.random.u8(..6) {
            0 | 1 => {
                let weights = self.matrices(&[], depth, &cols)?;
                self.graph.matmul(x, weights)?
            }
            2 => {
                let left = self.matrices(batch, &cols, rows)?;
                self.graph.matmul(left, x)?
            }
            3 => {
                let (taps, last) = (self.fresh(&[5.into()]), shape.len() - 1);
                self.graph.compute(&shape, |s, i| {
                    s.reduce(Binary::Add, &5.into(), |tap| {
                        let at = &i[last] + &tap - 2;
                        let value = s.load(x, [&i[..last], std::slice::from_ref(&at)].concat());
                        Expr::choose(at.within(depth), value, Expr::Const(Scalar::from(0f32)))
                            * s.load(taps, [tap])
                    })
                })?
            }
            _ => {
                let width = self.size();
                let (keys, values) =
                    (self.matrices(batch, depth, &cols)?, self.matrices(batch, &cols, &width)?);
                let scores = self.graph.matmul(x, keys)?;
                let (scores, bias) =
                    (self.bounded(scores)?, self.partner(&self.graph.shape(scores)));
                let scores = self.graph.map(Binary::Add, &[scores, bias.id])?;
                let weights = self.graph.add(Op::Softmax, &[scores])?;
                return self.graph.matmul(weights, values);
            }
        };
        if !self.is_small(product) {
            return Err(self.graph.error("too large"));
        }
        self.bounded(product)
    }
}
