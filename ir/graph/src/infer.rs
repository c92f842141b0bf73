//! Each operator's result type, and what it needs of its arguments.

use anyshape_core::limits::{DIM_ATOMS, RANK};
use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, DType, Dim, Shape, TensorType};
use anyshape_program::PANEL;

use crate::{Conv, Expr, Graph, NodeId, Op, Scope};

/// A condition that an operator needs, and how to say so.
pub(super) struct Need {
    pub cond: Cond,
    pub why: &'static str,
}

#[derive(Default)]
struct Needs(Vec<Need>);

impl Needs {
    fn add(&mut self, cond: Cond, why: &'static str) {
        if cond != Cond::TRUE {
            self.0.push(Need { cond, why });
        }
    }

    fn same(&mut self, a: &[Dim], b: &[Dim], why: &'static str) {
        self.add((a.len() == b.len()).into(), why);
        a.iter().zip(b).for_each(|(a, b)| self.add(a.equals(b), why));
    }

    fn sizes(&mut self, shape: &[Dim]) -> Shape {
        shape.iter().for_each(|size| self.add(size.ge(0), "sizes that are not negative"));
        shape.to_vec()
    }

    fn panels(&mut self, shape: &[Dim], depth: &Dim, cols: &Dim) {
        self.same(
            shape,
            &[cols.ceil_div(PANEL), depth.clone(), PANEL.into()],
            "panels that cover the columns",
        );
    }

    /// The shape of a matrix product.
    fn product(&mut self, a: &[Dim], b: &[Dim]) -> Result<Shape, String> {
        let ([batch @ .., rows, depth], [other @ .., inner, cols]) = (a, b) else {
            return Err("needs at least two axes".into());
        };
        if !other.is_empty() {
            self.same(batch, other, "equal leading axes");
        }
        self.add(depth.equals(inner), "equal inner sizes");
        Ok([batch, &[rows.clone(), cols.clone()]].concat())
    }
}

fn ensure(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

fn ensure_reduces(op: Binary, dtype: DType) -> Result<(), String> {
    ensure(op.accepts(dtype) && op.identity(dtype).is_some(), &format!("cannot reduce with {op}"))
}

/// `image` and `filters` are ranks, with two axes beside those that are slid along.
fn ensure_slides(conv: &Conv, image: usize, filters: usize) -> Result<(), String> {
    let Conv { strides, dilations, before, sizes, groups } = conv;
    let ranks = [strides.len(), dilations.len(), before.len(), sizes.len()].map(|n| n + 2);
    let fits = ranks == [image; 4] && filters == image && image > 2;
    ensure(fits, "needs a stride, a dilation and a padding for each axis of an image")?;
    let positive = strides.iter().chain(dilations).chain([groups]).all(|&n| n > 0);
    ensure(positive, "needs strides, dilations and groups of at least 1")?;
    ensure(!before.iter().any(Dim::is_undefined), "overflows")
}

fn reduced(shape: &[Dim], axes: &[usize]) -> Result<Shape, String> {
    let valid = axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < shape.len());
    ensure(valid, &format!("cannot reduce axes {axes:?}"))?;
    let size = |axis| if axes.contains(&axis) { Dim::ONE } else { Dim::clone(&shape[axis]) };
    Ok((0..shape.len()).map(size).collect())
}

/// The types that an attention's score expression sees: the product stands in for the queries.
pub(super) fn score_arguments(args: &[TensorType]) -> Vec<TensorType> {
    let mut types = args.to_vec();
    types[0].dtype = DType::F32;
    if let Some((last, keys)) = types[0].shape.last_mut().zip(args[1].shape.last()) {
        *last = keys.clone();
    }
    types
}

impl Graph {
    /// The type of `op` on arguments of `types`, or what is wrong with them.
    pub(super) fn infer(
        &self,
        op: &Op,
        args: &[NodeId],
        types: &[TensorType],
    ) -> Result<(TensorType, Vec<Need>), String> {
        let computes = op.is_anchor() || matches!(op, Op::Mean(_) | Op::Sort { .. } | Op::Kth);
        if let Some(narrow) = types.iter().find(|ty| computes && ty.dtype.is_narrow()) {
            return Err(format!("is not defined for {}: cast it first", narrow.dtype));
        }
        let mut needs = Needs::default();
        let like = |x: &TensorType, shape: Shape| TensorType::new(x.dtype, shape);
        let ty = match (op, types) {
            (Op::Input(position), []) => {
                self.inputs.get(*position).ok_or("is not declared")?.0.ty.clone()
            }
            (Op::Constant(tensor), []) => {
                let shape: Shape = tensor.shape().iter().map(|&size| size.into()).collect();
                TensorType::new(tensor.dtype(), shape)
            }
            (Op::Weight(_, ty), []) => ty.clone(),
            (Op::CallNumber | Op::Seed, []) => TensorType::new(DType::I64, []),
            (Op::Fill(value, shape), []) => TensorType::new(value.dtype(), needs.sizes(shape)),
            (Op::Dims(values, ty), []) => {
                let fits = ty.fixed_shape().is_some() && ty.count() == values.len() as i64;
                ensure(
                    fits && !ty.dtype.is_float() && !ty.dtype.is_narrow(),
                    "needs one integer for each element",
                )?;
                ensure(!values.iter().any(Dim::is_undefined), "overflows or divides by zero")?;
                ty.clone()
            }
            (Op::Map(function), [first, rest @ ..]) => {
                rest.iter().for_each(|x| needs.same(&first.shape, &x.shape, "equal shapes"));
                let dtypes: Vec<DType> = types.iter().map(|ty| ty.dtype).collect();
                let dtype = function.result(&dtypes).ok_or("is not defined for these types")?;
                TensorType::new(dtype, first.shape.clone())
            }
            (&Op::Demote(half), [x]) => {
                ensure(
                    x.dtype == DType::F32 && half.is_half(),
                    "needs f32, and gives f16 or bf16",
                )?;
                TensorType::new(half, x.shape.clone())
            }
            (Op::Reduce(op, axes), [x]) => {
                ensure_reduces(*op, x.dtype)?;
                like(x, reduced(&x.shape, axes)?)
            }
            (Op::Mean(axes), [x]) => {
                ensure(x.dtype.is_float(), "needs floats")?;
                like(x, reduced(&x.shape, axes)?)
            }
            (Op::Reshape(shape), [x]) => {
                let ty = like(x, needs.sizes(shape));
                needs.add(ty.count().equals(x.count()), "a shape with as many elements");
                ty
            }
            (Op::Transpose(order), [x]) => {
                let rank = x.shape.len();
                let valid = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                ensure(valid, &format!("cannot put the axes in the order {order:?}"))?;
                like(x, order.iter().map(|&axis| x.shape[axis].clone()).collect())
            }
            (Op::Broadcast(shape), [x]) => {
                ensure(shape.len() >= x.shape.len(), "cannot drop axes")?;
                let ty = like(x, needs.sizes(shape));
                for (from, to) in x.shape.iter().rev().zip(shape.iter().rev()) {
                    let parts = self.broadcast_parts(to);
                    if !self.broadcast_parts(from).iter().all(|part| parts.contains(part)) {
                        needs.add(from.equals(to) | from.equals(1), "sizes that are equal or 1");
                    }
                }
                ty
            }
            (Op::Slice { starts, steps, shape }, [x]) => {
                let ranks = [starts.len(), steps.len(), shape.len()];
                ensure(ranks == [x.shape.len(); 3], "needs a start, step and size for each axis")?;
                ensure(!starts.iter().chain(steps).any(Dim::is_undefined), "overflows")?;
                let ty = like(x, needs.sizes(shape));
                for (((start, step), size), limit) in
                    starts.iter().zip(steps).zip(shape).zip(&x.shape)
                {
                    let inside = start.within(limit) & (start + (size - 1) * step).within(limit);
                    if !self.facts.assuming(&size.ge(1)).proves(&inside) {
                        needs.add(size.equals(0) | inside, "indices that are in range");
                    }
                }
                ty
            }
            (Op::Pad { before, shape }, [x, fill]) => {
                ensure(
                    [before.len(), shape.len()] == [x.shape.len(); 2],
                    "needs one amount an axis",
                )?;
                ensure(!before.iter().any(Dim::is_undefined), "overflows")?;
                ensure(
                    *fill == like(x, Vec::new()),
                    "needs a scalar of the same type to pad with",
                )?;
                like(x, needs.sizes(shape))
            }
            (Op::Concat(axis), [first, rest @ ..]) => {
                ensure(
                    types.iter().all(|x| *axis < x.shape.len()),
                    &format!("has no axis {axis}"),
                )?;
                let mut shape = first.shape.clone();
                for x in rest {
                    ensure(x.dtype == first.dtype, "needs one element type")?;
                    let mut expected = first.shape.clone();
                    expected[*axis] = x.shape[*axis].clone();
                    needs.same(&expected, &x.shape, "equal sizes on the other axes");
                    shape[*axis] = &shape[*axis] + &x.shape[*axis];
                }
                like(first, shape)
            }
            (Op::Gather(axis), [x, indices]) => {
                ensure(*axis < x.shape.len(), &format!("has no axis {axis}"))?;
                ensure(indices.dtype == DType::I64, "needs i64 indices")?;
                like(x, [&x.shape[..*axis], &indices.shape, &x.shape[axis + 1..]].concat())
            }
            (Op::Compute(expr, shape), _) => {
                TensorType::new(expr.dtype(types, shape.len())?, needs.sizes(shape))
            }
            (Op::MatMul, [a, b]) if [a.dtype, b.dtype] == [DType::U8, DType::I8] => {
                TensorType::new(DType::I32, needs.product(&a.shape, &b.shape)?)
            }
            (Op::MatMul, [a, b]) => {
                ensure(a.dtype == b.dtype && a.dtype != DType::Bool, "needs numbers of one type")?;
                like(a, needs.product(&a.shape, &b.shape)?)
            }
            (Op::PackedMatMul { cols, .. }, [a, b]) => {
                let dtype = match [a.dtype.widened(), b.dtype.widened()] {
                    [DType::F32, DType::F32] => DType::F32,
                    [DType::U8, DType::I8] => DType::I32,
                    _ => return Err("needs floats of up to 32 bits, or u8 and i8".into()),
                };
                let (depth, cols) = (a.shape.last().ok_or("needs an axis")?, Dim::from(*cols));
                let (batch, panels) = b.shape.split_at(b.shape.len().saturating_sub(3));
                let parts = 4 / b.dtype.size() as i64;
                let expected =
                    [cols.ceil_div(PANEL), depth.ceil_div(parts), (PANEL * parts).into()];
                needs.same(panels, &expected, "panels that cover the columns");
                let plain = [batch, &[depth.clone(), cols]].concat();
                TensorType::new(dtype, needs.product(&a.shape, &plain)?)
            }
            (&Op::BlockMatMul { cols, format }, [x, codes, scales, zeros, of_x @ ..]) => {
                let is_narrow =
                    |it: &TensorType| it.dtype.widened() == DType::F32 || it.dtype == DType::U8;
                ensure(
                    codes.dtype == DType::I32 && is_narrow(scales) && is_narrow(zeros),
                    "needs i32 codes, with scales and zeros that f32 holds",
                )?;
                ensure(
                    format.is_valid(),
                    "needs codes of 2, 4 or 8 bits, in blocks of whole words",
                )?;
                let (length, rows) = x.shape.split_last().ok_or("needs an axis")?;
                let (depth, whole) = match (x.dtype, of_x.len()) {
                    (DType::F32, 0) => (length.clone(), format.parts()),
                    (DType::I32, 2) => (length * 4, format.block as i64),
                    _ => {
                        return Err(
                            "needs f32, or words of bytes with their scales and sums".into()
                        );
                    }
                };
                let fixed = depth.as_const().is_some_and(|depth| depth % whole == 0);
                ensure(fixed, "needs a fixed number of whole words or blocks in a column")?;
                let (cols, blocks) = (Dim::from(cols), depth.ceil_div(format.block));
                needs.panels(&codes.shape, &depth.floor_div(format.parts()), &cols);
                [scales, zeros].iter().for_each(|each| needs.panels(&each.shape, &blocks, &cols));
                for each in of_x {
                    ensure(each.dtype == DType::F32, "needs scales and sums of f32")?;
                    needs.same(
                        &each.shape,
                        &[rows, std::slice::from_ref(&blocks)].concat(),
                        "a scale and a sum for each block",
                    );
                }
                TensorType::new(DType::F32, needs.product(&x.shape, &[length.clone(), cols])?)
            }
            (Op::Conv(conv), [x, w]) => {
                ensure(x.dtype == w.dtype && x.dtype != DType::Bool, "needs numbers of one type")?;
                ensure_slides(conv, x.shape.len(), w.shape.len())?;
                needs.add(
                    x.shape[1].equals(&w.shape[1] * conv.groups),
                    "filters for as many channels",
                );
                needs
                    .add(w.shape[0].modulo(conv.groups).equals(0), "as many filters in each group");
                like(x, [&x.shape[..1], &w.shape[..1], &needs.sizes(&conv.sizes)].concat())
            }
            (Op::Depthwise(conv), [x, w]) => {
                ensure_slides(conv, x.shape.len(), w.shape.len() + 1)?;
                let (last, channels) = (w.shape.len() - 1, [Dim::from(conv.groups)]);
                let narrow = w.shape[last - 1]
                    .as_const()
                    .is_some_and(|taps| taps <= Conv::MAX_DEPTHWISE_TAPS);
                ensure(
                    narrow && [x.dtype, w.dtype] == [DType::F32; 2],
                    "needs f32 and a small, fixed kernel",
                )?;
                needs.same(&x.shape[last + 1..], &channels, "a group for each channel");
                needs.same(&w.shape[last..], &channels, "a filter for each channel");
                like(x, [&x.shape[..1], &needs.sizes(&conv.sizes), &channels].concat())
            }
            (Op::Winograd(op), [x, w, plain]) => {
                let ranks = [x.shape.len(), w.shape.len(), op.before.len(), op.sizes.len()];
                let valid = ranks == [4, 4, 2, 2]
                    && [2, 4].contains(&op.square)
                    && w.fixed_shape().is_some();
                ensure(
                    valid && [x.dtype, w.dtype, plain.dtype] == [DType::F32; 3],
                    "needs f32 images and fixed filters",
                )?;
                needs.add(w.shape[0].equals(op.side().pow(2)), "a matrix for each point");
                needs.panels(&w.shape[1..], &x.shape[3], &op.cols.into());
                needs.same(
                    &plain.shape,
                    &crate::replaced(&w.shape, 0, 9.into()),
                    "a matrix for each tap",
                );
                like(x, [&x.shape[..1], &needs.sizes(&op.sizes), &[op.cols.into()]].concat())
            }
            (Op::Softmax | Op::Norm { .. }, [x]) => {
                ensure(x.dtype.is_float() && !x.shape.is_empty(), "needs floats and an axis")?;
                let mixed = matches!(op, Op::Norm { epsilon, .. } if epsilon.dtype() != x.dtype);
                ensure(!mixed, "needs an epsilon of the same type")?;
                x.clone()
            }
            (Op::Attention { score, .. }, [q, k, v, ..]) => {
                let agree = [k.dtype, v.dtype] == [q.dtype; 2] && q.dtype.widened() == DType::F32;
                ensure(agree, "needs f32, or halves of one type")?;
                ensure([k.shape.len(), v.shape.len()] == [q.shape.len(); 2], "needs equal ranks")?;
                let scores = needs.product(&q.shape, &k.shape)?;
                let dtype = score.dtype(&score_arguments(types), scores.len())?;
                let (index, mut in_place) = (Scope::index(scores.len()), true);
                score.visit(&mut |expr| match expr {
                    Expr::Load(0, at) => in_place &= *at == index,
                    Expr::Load(1 | 2, _) => in_place = false,
                    _ => {}
                });
                ensure(dtype == DType::F32 && in_place, "needs an f32 score of each product")?;
                TensorType::new(DType::F32, needs.product(&scores, &v.shape)?)
            }
            (Op::Scatter(combine), [x, indices, updates]) => {
                let axes = match indices.shape.as_slice() {
                    [_, axes] if indices.dtype == DType::I64 => axes.as_const(),
                    _ => None,
                };
                let slice = axes.and_then(|axes| x.shape.get(usize::try_from(axes).ok()?..));
                let slice = slice.ok_or("needs i64 indices with a fixed number of axes")?;
                let accepted = combine.is_none_or(|op| ensure_reduces(op, x.dtype).is_ok());
                ensure(updates.dtype == x.dtype && accepted, "is not defined for these types")?;
                let expected = [&indices.shape[..1], slice].concat();
                needs.same(&updates.shape, &expected, "one slice for each index");
                x.clone()
            }
            (Op::Update { axis, start }, [x, part]) => {
                let is_input = matches!(self[args[0]].op, Op::Input(_));
                ensure(
                    is_input && x.dtype == part.dtype,
                    "needs an input, and a part of its type",
                )?;
                ensure(
                    *axis < x.shape.len().min(part.shape.len()),
                    &format!("has no axis {axis}"),
                )?;
                let mut expected = x.shape.clone();
                expected[*axis] = part.shape[*axis].clone();
                needs.same(&expected, &part.shape, "equal sizes on the other axes");
                needs.add(
                    start.ge(0) & (start + &part.shape[*axis]).le(&x.shape[*axis]),
                    "room for the part",
                );
                x.clone()
            }
            (Op::Scan(op), [x]) => {
                ensure(!x.shape.is_empty(), "needs an axis")?;
                ensure_reduces(*op, x.dtype).map(|()| x.clone())?
            }
            (Op::Sort { .. }, [x]) => {
                ensure(!x.shape.is_empty(), "needs an axis")?;
                TensorType::new(DType::I64, x.shape.clone())
            }
            (Op::Kth, [x, ranks]) => {
                let (_, rows) = x.shape.split_last().ok_or("needs an axis")?;
                let valid =
                    x.dtype.is_float() && ranks.dtype == DType::I64 && ranks.shape.len() == 1;
                ensure(valid, "needs floats and a vector of i64 ranks")?;
                like(x, [rows, &ranks.shape].concat())
            }
            (Op::Bind(_), [x]) => {
                ensure(*x == TensorType::new(DType::I64, []), "needs an i64 scalar")?;
                x.clone()
            }
            (Op::Control(control), _) => {
                control.check_arguments(types)?;
                TensorType::new(DType::Bool, [Dim::ZERO])
            }
            (Op::Result(position), [_]) => match &self[args[0]].op {
                Op::Control(control) => {
                    control.results.get(*position).ok_or("does not exist")?.clone()
                }
                _ => return Err("needs an if, a loop or a native operator".into()),
            },
            _ => return Err("has the wrong number of arguments".into()),
        };
        if ty.shape.len() > RANK {
            return Err(format!("has {} axes, and the limit is {RANK}", ty.shape.len()));
        } else if ty.shape.iter().any(|size| size.size() > DIM_ATOMS) {
            return Err(format!("has a size of more than {DIM_ATOMS} parts"));
        }
        ensure(!ty.shape.iter().any(Dim::has_indices), "has a size that depends on an index")?;
        let overflows = ty.shape.iter().any(Dim::is_undefined) || ty.count().is_undefined();
        ensure(!overflows, "has a size that overflows or divides by zero")?;
        Ok((ty, needs.0))
    }
}
