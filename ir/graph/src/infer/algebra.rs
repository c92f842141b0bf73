//! The types of leaves, control flow, maps, reductions, and operators that move or reorder elements.

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Shape, TensorType};

use super::{Needs, WRONG_ARITY, ensure, like};
use crate::{Graph, NodeId, Op};

/// Inputs, constants, binds and control flow.
pub fn structural(
    graph: &Graph,
    op: &Op,
    args: &[NodeId],
    types: &[TensorType],
    needs: &mut Needs,
) -> Result<TensorType, String> {
    Ok(match (op, types) {
        (Op::Input(position), []) => {
            graph.inputs.get(*position).ok_or("is not declared")?.0.ty.clone()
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
        (Op::Bind(_), [x]) => {
            ensure(*x == TensorType::new(DType::I64, []), "needs an i64 scalar")?;
            x.clone()
        }
        (Op::Define(_, size), []) => {
            ensure(!size.is_undefined(), "overflows or divides by zero")?;
            TensorType::new(DType::Bool, [Dim::ZERO])
        }
        (Op::Control(control), _) => {
            control.check_arguments(types)?;
            TensorType::new(DType::Bool, [Dim::ZERO])
        }
        (Op::Result(position), [_]) => match &graph[args[0]].op {
            Op::Control(control) => control.results.get(*position).ok_or("does not exist")?.clone(),
            _ => return Err("needs an if, a loop or a native operator".into()),
        },
        _ => return Err(WRONG_ARITY.into()),
    })
}

/// Elementwise maps, reductions and `compute`.
pub fn computed(op: &Op, types: &[TensorType], needs: &mut Needs) -> Result<TensorType, String> {
    Ok(match (op, types) {
        (Op::Map(function), [first, rest @ ..]) => {
            rest.iter().for_each(|x| needs.same(&first.shape, &x.shape, "equal shapes"));
            let dtypes: Vec<DType> = types.iter().map(|ty| ty.dtype).collect();
            let dtype = function.result(&dtypes).ok_or("is not defined for these types")?;
            TensorType::new(dtype, first.shape.clone())
        }
        (&Op::Demote(half), [x]) => {
            ensure(x.dtype == DType::F32 && half.is_half(), "needs f32, and gives f16 or bf16")?;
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
        (Op::Compute(expr, shape), _) => {
            TensorType::new(expr.dtype(types, shape.len())?, needs.sizes(shape))
        }
        _ => return Err(WRONG_ARITY.into()),
    })
}

/// Operators that only move elements.
pub fn moved(
    graph: &Graph,
    op: &Op,
    types: &[TensorType],
    needs: &mut Needs,
) -> Result<TensorType, String> {
    Ok(match (op, types) {
        (Op::Reshape(shape), [x]) => {
            let ty = like(x, needs.sizes(shape));
            needs.add(ty.count().equals(x.count()), "a shape with as many elements");
            ty
        }
        (Op::Transpose(order), [x]) => {
            let rank = x.shape.len();
            let valid = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
            ensure(valid, &format!("cannot put the axes in the order {order:?}"))?;
            like(x, crate::permuted(&x.shape, order))
        }
        (Op::Broadcast(shape), [x]) => {
            ensure(shape.len() >= x.shape.len(), "cannot drop axes")?;
            let ty = like(x, needs.sizes(shape));
            for (from, to) in x.shape.iter().rev().zip(shape.iter().rev()) {
                let parts = graph.broadcast_parts(to);
                if !graph.broadcast_parts(from).iter().all(|part| parts.contains(part)) {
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
            for (((start, step), size), limit) in starts.iter().zip(steps).zip(shape).zip(&x.shape)
            {
                if *start == 0 && *step == 1 && size == limit {
                    continue;
                }
                let inside = start.within(limit) & (start + (size - 1) * step).within(limit);
                if !graph.facts.assuming(&size.ge(1)).proves(&inside) {
                    needs.add(size.equals(0) | inside, "indices that are in range");
                }
            }
            ty
        }
        (Op::Pad { before, shape }, [x, fill]) => {
            ensure([before.len(), shape.len()] == [x.shape.len(); 2], "needs one amount an axis")?;
            ensure(!before.iter().any(Dim::is_undefined), "overflows")?;
            ensure(*fill == like(x, Vec::new()), "needs a scalar of the same type to pad with")?;
            like(x, needs.sizes(shape))
        }
        (Op::Concat(axis), [first, rest @ ..]) => {
            ensure(types.iter().all(|x| *axis < x.shape.len()), &format!("has no axis {axis}"))?;
            let mut shape = first.shape.clone();
            for x in rest {
                ensure(x.dtype == first.dtype, "needs one element type")?;
                let mut expected = first.shape.clone();
                expected[*axis] = x.shape[*axis].clone();
                needs.same(&expected, &x.shape, "equal sizes on the other axes");
            }
            shape[*axis] =
                types.iter().map(|x| &x.shape[*axis]).sum::<Dim>().with_clamps_cancelled();
            like(first, shape)
        }
        (Op::Gather(axis), [x, indices]) => {
            ensure(*axis < x.shape.len(), &format!("has no axis {axis}"))?;
            ensure(indices.dtype == DType::I64, "needs i64 indices")?;
            like(x, [&x.shape[..*axis], &indices.shape, &x.shape[axis + 1..]].concat())
        }
        _ => return Err(WRONG_ARITY.into()),
    })
}

/// Operators whose result depends on an order: scatters, scans and sorts.
pub fn ordered(
    graph: &Graph,
    op: &Op,
    args: &[NodeId],
    types: &[TensorType],
    needs: &mut Needs,
) -> Result<TensorType, String> {
    Ok(match (op, types) {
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
            let is_input = matches!(graph[args[0]].op, Op::Input(_));
            ensure(is_input && x.dtype == part.dtype, "needs an input, and a part of its type")?;
            ensure(*axis < x.shape.len().min(part.shape.len()), &format!("has no axis {axis}"))?;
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
            let valid = x.dtype.is_float() && ranks.dtype == DType::I64 && ranks.shape.len() == 1;
            ensure(valid, "needs floats and a vector of i64 ranks")?;
            like(x, [rows, &ranks.shape].concat())
        }
        _ => return Err(WRONG_ARITY.into()),
    })
}

fn ensure_reduces(op: Binary, dtype: DType) -> Result<(), String> {
    ensure(op.accepts(dtype) && op.identity(dtype).is_some(), &format!("cannot reduce with {op}"))
}

fn reduced(shape: &[Dim], axes: &[usize]) -> Result<Shape, String> {
    let valid = axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < shape.len());
    ensure(valid, &format!("cannot reduce axes {axes:?}"))?;
    let size = |axis| if axes.contains(&axis) { Dim::ONE } else { Dim::clone(&shape[axis]) };
    Ok((0..shape.len()).map(size).collect())
}
