//! Parses each operator's attributes.

use anyshape_core::limits::UNLISTED_ELEMENTS;
use anyshape_core::{DType, Dim, Scalar, Tensor, TensorType};
use anyshape_program::Attributes;

use super::Result;
use super::dims::InScope;
use super::lex::{Kind, Token, Tokens};
use crate::Filtering;
use crate::{Blockwise, Conv, Elementwise, Graph, NodeId, Op, Physical, Saturation, Winograd};

/// Element `position` of the stream that SplitMix64 makes from `seed`, as 24 bits in `[-1, 1)`.
fn uniform(seed: u64, position: usize) -> f64 {
    let z = seed.wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((z ^ z >> 31) >> 40) as f64 / f64::from(1 << 23) - 1.0
}

impl Tokens<'_> {
    /// Parses the attributes of the operator `name`. Some come from its declared type, in which
    /// `...` stands for `leading` axes.
    pub fn op(
        &mut self,
        graph: &Graph,
        name: Token<'_>,
        args: &[NodeId],
        declared: Option<&TensorType>,
        leading: usize,
    ) -> Result<Op> {
        let ty = |t: &Self| {
            let missing = || format!("{name} needs a type, as in `%y: f32[n, 4] = {}`", name.text);
            declared.cloned().ok_or_else(|| t.error(name, missing()))
        };
        let first = |t: &Self| {
            args.first().copied().ok_or_else(|| t.error(name, format!("{name} needs an argument")))
        };
        let scope = InScope::default();
        let dims = |t: &mut Self, word| t.after(word, |t| t.dims(scope));
        let axis = |t: &mut Self| {
            let (token, from_end, count) = (t.peek(), t.eat("-"), t.whole::<usize>()?);
            if !from_end {
                return Ok(count);
            }
            let axis = graph.rank(first(t)?).checked_sub(count);
            axis.ok_or_else(|| t.error(token, format!("there is no axis -{count}")))
        };
        let axes = |t: &mut Self| t.after("axes", |t| t.list(["[", "]"], axis));
        Ok(match name.text {
            "constant" => Op::Constant(self.constant(&ty(self)?)?),
            "random" => Op::Constant(self.random(&ty(self)?)?),
            "weight" => Op::Weight(self.whole()?, ty(self)?),
            "call_number" => Op::CallNumber,
            "seed" => Op::Seed,
            "fill" => Op::Fill(self.scalar(ty(self)?.dtype)?, ty(self)?.shape),
            "dims" => Op::Dims(self.dims(scope)?, ty(self)?),
            "cast" => Op::Map(Elementwise::Cast(ty(self)?.dtype)),
            "demote" => Op::Demote(ty(self)?.dtype),
            "bitcast" => Op::Map(Elementwise::Bitcast(ty(self)?.dtype)),
            "reduce" => Op::Reduce(self.after("with", Self::combiner)?, axes(self)?),
            "mean" => Op::Mean(axes(self)?),
            "reshape" => Op::Reshape(ty(self)?.shape),
            "transpose" => Op::Transpose(axes(self)?),
            "broadcast" => Op::Broadcast(ty(self)?.shape),
            "slice" => Op::Slice {
                starts: dims(self, "starts")?,
                steps: dims(self, "steps")?,
                shape: ty(self)?.shape,
            },
            "pad" => Op::Pad { before: dims(self, "before")?, shape: ty(self)?.shape },
            "concat" => Op::Concat(self.after("axis", axis)?),
            "gather" => Op::Gather(self.after("axis", axis)?),
            "compute" => {
                let shape = ty(self)?.shape;
                let scope = InScope { leading, indices: shape.len() - leading };
                Op::Compute(self.after("as", |t| t.expr(scope))?, shape)
            }
            "matmul" => Op::MatMul,
            "quantized_matmul" => Op::QuantizedMatMul {
                format: self.blockwise()?,
                int8_activations: self.eat("int8_activations"),
            },
            "conv" => Op::Conv(self.conv(&ty(self)?.shape, 2)?),
            "packed_matmul" | "block_matmul" | "depthwise" | "winograd" => {
                self.physical(name, &ty(self)?.shape)?.into()
            }
            "top_k" => {
                let count = ty(self)?.shape.pop().unwrap_or(Dim::ZERO);
                Physical::TopK { descending: self.eat("descending"), count }.into()
            }
            "round_int16" => Physical::RoundInt16(self.after("axis", axis)?).into(),
            "outer_scan" => {
                let op = self.after("with", Self::combiner)?;
                Physical::OuterScan(op, self.after("axis", axis)?).into()
            }
            "softmax" => Op::Softmax,
            "layer_norm" | "rms_norm" => {
                let dtype = graph.dtype(first(self)?);
                let epsilon = self.after("epsilon", |t| t.scalar(dtype))?;
                Op::Norm { center: name.text == "layer_norm", epsilon }
            }
            "attention" => {
                let scope = InScope { indices: graph.rank(first(self)?), ..scope };
                let nan_to_zero = self.eat("nan_to_zero");
                Op::Attention {
                    score: self.after("score", |t| t.expr(scope))?,
                    nan_to_zero,
                    int16: false,
                    packing: None,
                }
            }
            "scatter" => Op::Scatter(self.eat("with").then(|| self.combiner()).transpose()?),
            "scan" => Op::Scan(self.after("with", Self::combiner)?),
            "sort" => Op::Sort { descending: self.eat("descending") },
            "kth" => Op::Kth,
            "result" => Op::Result(self.whole()?),
            other => match Elementwise::from_name(other) {
                Some(function) => Op::Map(function),
                None => return Err(self.error(name, format!("there is no operator {name}"))),
            },
        })
    }

    /// The attributes of the physical operator `name`, whose result has this shape.
    fn physical(&mut self, name: Token<'_>, shape: &[Dim]) -> Result<Physical> {
        let cols = shape.last().and_then(|n| n.as_const()?.try_into().ok());
        let cols = cols.ok_or_else(|| self.error(name, "this needs a fixed number of columns"));
        Ok(match name.text {
            "packed_matmul" => {
                let stated = Saturation::ALL.iter().copied().find(|it| self.eat(it.name()));
                Physical::PackedMatMul {
                    cols: cols?,
                    saturation: stated.unwrap_or(Saturation::Common),
                    skips_zeros: false,
                }
            }
            "block_matmul" => Physical::BlockMatMul { cols: cols?, format: self.blockwise()? },
            "depthwise" => {
                Physical::Depthwise(self.conv(&shape[..shape.len().saturating_sub(1)], 1)?)
            }
            _ => {
                let conv = self.conv(&shape[..shape.len().saturating_sub(1)], 1)?;
                let mut wholes = |word| self.after(word, |t| t.list(["[", "]"], Self::whole));
                let (kernel, taps, tile) = (wholes("kernel")?, wholes("taps")?, wholes("tile")?);
                let axis = |((kernel, taps), tile)| Filtering { kernel, taps, tile };
                let axes = kernel.into_iter().zip(taps).zip(tile).map(axis).collect();
                Physical::Winograd(Winograd { conv, axes, cols: cols? })
            }
        })
    }

    /// The attributes of a convolution, whose image has the sizes of `shape` from axis `first` on.
    fn conv(&mut self, shape: &[Dim], first: usize) -> Result<Conv> {
        let wholes = |t: &mut Self, word| t.after(word, |t| t.list(["[", "]"], Self::whole));
        Ok(Conv {
            strides: wholes(self, "strides")?,
            dilations: wholes(self, "dilations")?,
            before: self.after("before", |t| t.dims(InScope::default()))?,
            groups: self.after("groups", Self::whole)?,
            sizes: shape.iter().skip(first).cloned().collect(),
        })
    }

    fn blockwise(&mut self) -> Result<Blockwise> {
        Ok(Blockwise {
            bits: self.after("bits", Self::whole)?,
            block: self.after("block", Self::whole)?,
        })
    }

    /// Expects the keyword `word`, and then parses with `read`.
    pub fn after<T>(&mut self, word: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect(word).and_then(|()| read(self))
    }

    /// A native operator's attributes, as in `with (lower = i64[] [1], mode = "fast")`.
    pub fn attributes(&mut self) -> Result<Attributes> {
        let attribute = |t: &mut Self| {
            let name = t.then("=", Self::name)?;
            if t.peek().kind != Kind::Quoted {
                let ty = t.tensor_type()?;
                return Ok((name, t.constant(&ty)?));
            }
            let (start, text) = (t.peek(), t.name()?);
            let bytes = Tensor::new(&[text.len()], text.as_bytes());
            Ok((name, bytes.map_err(|error| t.error(start, error.to_string()))?))
        };
        let listed = self.eat("with").then(|| self.list(["(", ")"], attribute)).transpose()?;
        Ok(listed.into_iter().flatten().collect())
    }

    /// The fixed shape of a constant, and its number of elements.
    fn fixed(&self, ty: &TensorType) -> Result<(Vec<usize>, usize)> {
        let count = ty.count().as_const().and_then(|count| count.try_into().ok());
        let unfixed = || self.error(self.peek(), "a constant needs fixed sizes");
        ty.fixed_shape().zip(count).ok_or_else(unfixed)
    }

    fn constant(&mut self, ty: &TensorType) -> Result<Tensor> {
        let (start, (shape, count)) = (self.peek(), self.fixed(ty)?);
        if start.text == "..." {
            let why = "this constant's elements were left out: an outline cannot be read back";
            return Err(self.error(start, why));
        }
        let values = self.list(["[", "]"], |t| t.scalar(ty.dtype))?;
        if values.len() != count {
            return Err(
                self.error(start, format!("expected {count} elements, found {}", values.len()))
            );
        }
        let tensor = Tensor::from_fn(ty.dtype, &shape, |position| values[position]);
        tensor.map_err(|error| self.error(start, error.to_string()))
    }

    /// One value, or a vector of them in square brackets.
    pub fn elements(&mut self, dtype: DType) -> Result<Tensor> {
        let start = self.peek();
        if start.text != "[" {
            return self.scalar(dtype).map(Tensor::scalar);
        }
        let values = self.list(["[", "]"], |t| t.scalar(dtype))?;
        let tensor = Tensor::from_fn(dtype, &[values.len()], |position| values[position]);
        tensor.map_err(|error| self.error(start, error.to_string()))
    }

    fn random(&mut self, ty: &TensorType) -> Result<Tensor> {
        let (start, (shape, count)) = (self.peek(), self.fixed(ty)?);
        if count > UNLISTED_ELEMENTS {
            return Err(
                self.error(start, format!("`random` gives at most {UNLISTED_ELEMENTS} elements"))
            );
        }
        let number = |t: &mut Self| t.scalar(DType::F64).map(Scalar::to_f64);
        let (seed, scale) = (self.after("seed", Self::whole)?, self.after("scale", number)?);
        let offset = if self.eat("offset") { number(self)? } else { 0.0 };
        let element = |position| (offset + scale * uniform(seed, position)).into();
        Tensor::from_fn(ty.dtype, &shape, element).map_err(|e| self.error(start, e.to_string()))
    }
}
