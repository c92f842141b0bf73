//! The types of matmuls, convolutions, attention, softmax and norms, logical and physical.

use anyshape_core::{DType, Dim, TensorType};
use anyshape_program::PANEL;

use super::{Needs, WRONG_ARITY, ensure, like, score_arguments};
use crate::Filtering;
use crate::{Conv, Expr, Op, Physical, Scope, replaced};
use crate::{Packing, Tokens};

/// The operators that front ends write.
pub fn logical(op: &Op, types: &[TensorType], needs: &mut Needs) -> Result<TensorType, String> {
    Ok(match (op, types) {
        (Op::MatMul, [a, b]) if [a.dtype, b.dtype] == [DType::U8, DType::I8] => {
            TensorType::new(DType::I32, needs.product(&a.shape, &b.shape)?)
        }
        (Op::MatMul, [a, b]) => {
            ensure(a.dtype == b.dtype && a.dtype != DType::Bool, "needs numbers of one type")?;
            like(a, needs.product(&a.shape, &b.shape)?)
        }
        (Op::Conv(conv), [x, w]) => {
            ensure(x.dtype == w.dtype && x.dtype != DType::Bool, "needs numbers of one type")?;
            ensure_slides(conv, x.shape.len(), w.shape.len())?;
            needs.add(x.shape[1].equals(&w.shape[1] * conv.groups), "filters for as many channels");
            needs.add(w.shape[0].modulo(conv.groups).equals(0), "as many filters in each group");
            like(x, [&x.shape[..1], &w.shape[..1], &needs.sizes(&conv.sizes)].concat())
        }
        (Op::Softmax | Op::Norm { .. }, [x]) => {
            ensure(x.dtype.is_float() && !x.shape.is_empty(), "needs floats and an axis")?;
            let mixed = matches!(op, Op::Norm { epsilon, .. } if epsilon.dtype() != x.dtype);
            ensure(!mixed, "needs an epsilon of the same type")?;
            x.clone()
        }
        (Op::Attention { score, packing, .. }, [q, k, v, ..]) => {
            let agree = [k.dtype, v.dtype] == [q.dtype; 2] && q.dtype.widened() == DType::F32;
            ensure(agree, "needs f32, or halves of one type")?;
            ensure([k.shape.len(), v.shape.len()] == [q.shape.len(); 2], "needs equal ranks")?;
            // Packed operands have one item, so they need not have the leading sizes of the queries.
            let fitted = |it: &TensorType| match packing {
                Some(_) if it.shape.len() > 2 => replaced(&it.shape, 0, q.shape[0].clone()),
                _ => it.shape.to_vec(),
            };
            let scores = needs.product(&q.shape, &fitted(k))?;
            let has_tokens = |it: &Packing| {
                it.scores.len() == scores.len() && types.len() >= 3 + Tokens::ARGUMENTS
            };
            ensure(
                packing.as_ref().is_none_or(has_tokens),
                "needs the tokens that it is packed by",
            )?;
            let dtype = score.dtype(&score_arguments(types, packing.as_ref()), scores.len())?;
            let (index, mut in_place) = (Scope::index(scores.len()), true);
            score.visit(&mut |expr| match expr {
                Expr::Load(0, at) => in_place &= *at == index,
                Expr::Load(1 | 2, _) => in_place = false,
                _ => {}
            });
            ensure(dtype == DType::F32 && in_place, "needs an f32 score of each product")?;
            TensorType::new(DType::F32, needs.product(&scores, &fitted(v))?)
        }
        (&Op::QuantizedMatMul { format, int8_activations }, [x, codes, scales, zeros]) => {
            let holds = |it: &TensorType| it.dtype.widened() == DType::F32 || it.dtype == DType::U8;
            let types_fit =
                x.dtype == DType::F32 && codes.dtype.is_int() && holds(scales) && holds(zeros);
            ensure(types_fit, "needs f32 and integer codes, with scales and zeros that f32 holds")?;
            ensure(format.is_valid(), "needs codes of 2, 4 or 8 bits, in blocks of whole words")?;
            let whole = if int8_activations { format.block } else { format.parts() as usize };
            let Some(&[depth @ (1..), cols]) = codes.fixed_shape().as_deref() else {
                return Err("needs a matrix of codes with fixed sizes".into());
            };
            let is_whole = depth.is_multiple_of(whole) && x.shape.last() == Some(&depth.into());
            ensure(is_whole, "needs a fixed number of whole words or blocks in a column")?;
            for each in [scales, zeros] {
                needs.same(
                    &each.shape,
                    &[depth.div_ceil(format.block).into(), cols.into()],
                    "a scale and a zero for each block",
                );
            }
            TensorType::new(DType::F32, replaced(&x.shape, x.shape.len() - 1, cols.into()))
        }
        _ => return Err(WRONG_ARITY.into()),
    })
}

/// The operators that passes choose for a target.
pub fn physical(
    op: &Physical,
    types: &[TensorType],
    needs: &mut Needs,
) -> Result<TensorType, String> {
    Ok(match (op, types) {
        (Physical::PackedMatMul { cols, .. }, [a, b, steps @ ..])
            if steps.len() == usize::from(b.dtype == DType::I16) =>
        {
            let dtype = match [a.dtype.widened(), b.dtype.widened()] {
                [DType::F32, DType::F32] => DType::F32,
                [DType::F32, DType::I16]
                    if b.shape.len() == 3
                        && let Some(depth) = a.shape.last().and_then(Dim::as_const) =>
                {
                    let expected = [crate::int16::blocks(depth)[0].into(), Dim::from(*cols)];
                    needs.same(&steps[0].shape, &expected, "a step for each block");
                    steps[0].dtype
                }
                [DType::U8, DType::I8] => DType::I32,
                _ => return Err("needs floats of up to 32 bits, or u8 and i8".into()),
            };
            let (depth, cols) = (a.shape.last().ok_or("needs an axis")?, Dim::from(*cols));
            let (batch, panels) = b.shape.split_at(b.shape.len().saturating_sub(3));
            let parts = 4 / b.dtype.size() as i64;
            let expected = [cols.ceil_div(PANEL), depth.ceil_div(parts), (PANEL * parts).into()];
            needs.same(panels, &expected, "panels that cover the columns");
            let plain = [batch, &[depth.clone(), cols]].concat();
            TensorType::new(dtype, needs.product(&a.shape, &plain)?)
        }
        (&Physical::BlockMatMul { cols, format }, [x, codes, scales, zeros, of_x @ ..]) => {
            let is_narrow =
                |it: &TensorType| it.dtype.widened() == DType::F32 || it.dtype == DType::U8;
            ensure(
                codes.dtype == DType::I32 && is_narrow(scales) && is_narrow(zeros),
                "needs i32 codes, with scales and zeros that f32 holds",
            )?;
            ensure(format.is_valid(), "needs codes of 2, 4 or 8 bits, in blocks of whole words")?;
            let (length, rows) = x.shape.split_last().ok_or("needs an axis")?;
            let (depth, whole) = match (x.dtype, of_x.len()) {
                (DType::F32, 0) => (length.clone(), format.parts()),
                (DType::I32, 2) => (length * 4, format.block as i64),
                _ => {
                    return Err("needs f32, or words of bytes with their scales and sums".into());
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
        (Physical::Depthwise(conv), [x, w]) => {
            ensure_slides(conv, x.shape.len(), w.shape.len() + 1)?;
            let last = w.shape.len() - 1;
            let is_whole = |members: &usize| x.shape[last + 1] == (members * conv.groups) as i64;
            let members = [2, 4, 8].into_iter().find(is_whole).unwrap_or(1);
            let channels = [Dim::from(conv.groups) * members];
            let narrow = w.shape[last - 1]
                .as_const()
                .is_some_and(|taps| taps <= Physical::MAX_DEPTHWISE_TAPS);
            ensure(
                narrow && [x.dtype, w.dtype] == [DType::F32; 2],
                "needs f32 and a small, fixed kernel",
            )?;
            needs.same(&x.shape[last + 1..], &channels, "a group for each channel");
            needs.same(&w.shape[last..], &[&channels[0] * members], "a filter for each channel");
            like(x, [&x.shape[..1], &needs.sizes(&conv.sizes), &channels].concat())
        }
        (Physical::Winograd(op), [x, w, plain]) => {
            ensure_slides(&op.conv, x.shape.len(), op.axes.len() + 2)?;
            let is_plain = op.conv.groups == 1 && op.conv.strides.iter().all(|&stride| stride == 1);
            ensure(
                is_plain && op.axes.iter().all(|it| it.is_valid()) && op.count(Filtering::side) > 1,
                "has no such transform",
            )?;
            let are_fixed =
                [w, plain].iter().all(|it| it.fixed_shape().is_some_and(|it| it.len() == 4));
            ensure(
                are_fixed && [x.dtype, w.dtype, plain.dtype] == [DType::F32; 3],
                "needs f32 images and fixed filters",
            )?;
            let (channels, cols) = (&x.shape[x.shape.len() - 1], Dim::from(op.cols));
            needs.add(w.shape[0].equals(op.count(Filtering::side)), "a matrix for each point");
            needs.panels(&w.shape[1..], &(channels * op.count(Filtering::segments)), &cols);
            needs.add(plain.shape[0].equals(op.count(|it| it.kernel)), "a matrix for each tap");
            needs.panels(&plain.shape[1..], channels, &cols);
            like(x, [&x.shape[..1], &needs.sizes(&op.conv.sizes), &[cols]].concat())
        }
        (Physical::TopK { count, .. }, [x]) => {
            let length = x.shape.last().ok_or("needs an axis")?;
            needs.add(count.ge(0) & count.le(length), "a count within the axis");
            TensorType::new(DType::I64, replaced(&x.shape, x.shape.len() - 1, count.clone()))
        }
        (Physical::RoundInt16(axis), [x]) => {
            let is_fixed = x.shape.get(*axis).and_then(Dim::as_const) > Some(0);
            ensure(x.dtype == DType::F32 && is_fixed, "needs f32 and an axis of a fixed size")?;
            x.clone()
        }
        (Physical::OuterScan(op, axis), [x]) => {
            ensure(axis + 1 < x.shape.len(), "needs an axis before the last")?;
            ensure(op.identity(x.dtype).is_some(), "needs a reduction of this type")?;
            x.clone()
        }
        _ => return Err(WRONG_ARITY.into()),
    })
}

/// Checks a convolution's attributes against the ranks `image` and `filters`, each of which is the
/// number of spatial axes plus two.
fn ensure_slides(conv: &Conv, image: usize, filters: usize) -> Result<(), String> {
    let Conv { strides, dilations, before, sizes, groups } = conv;
    let ranks = [strides.len(), dilations.len(), before.len(), sizes.len()].map(|n| n + 2);
    let fits = ranks == [image; 4] && filters == image && image > 2;
    ensure(fits, "needs a stride, a dilation and a padding for each axis of an image")?;
    let positive = strides.iter().chain(dilations).chain([groups]).all(|&n| n > 0);
    ensure(positive, "needs strides, dilations and groups of at least 1")?;
    ensure(!before.iter().any(Dim::is_undefined), "overflows")
}
