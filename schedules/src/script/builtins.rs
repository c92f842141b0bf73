//! The names that every kernel can use: types, the target's constants, and functions.

use std::rc::Rc;

use anyshape_core::scalar::{Func, Unary};
use anyshape_core::{DType, Dim};
use anyshape_graph::Elementwise;
use anyshape_loops::{Type, Val};
use anyshape_targets::CpuSpec;

use super::Result;
use super::syntax::Expr;
use super::value::{Frame, MAX_ITEMS, Memory, Value};
use crate::Processor;
use crate::element::rounded;
use crate::gpu::mapping::{Mapping, repeat, spatial};
use crate::storage::stored;

/// More elements than any block's shared memory holds. The verifier knows the exact limit.
const MAX_SHARED: i64 = 1 << 18;

/// The rows and the columns of the register tile of a GPU's thread.
const GPU_TILE: i64 = 4;

/// The product of two task mappings of this rank.
pub fn mapping<'k>(outer: Mapping, inner: Mapping, rank: usize) -> Result<Value<'k>> {
    let product = outer * inner;
    let [rows, cols] = product.shape();
    if product.workers() > MAX_ITEMS || rows * cols / product.workers() > MAX_ITEMS {
        return Err(format!(
            "a task mapping has at most {MAX_ITEMS} workers, each with as many cells"
        )
        .into());
    }
    Ok(Value::Mapping(product, rank))
}

/// A constant shape, and its number of elements, which is at most `most`.
fn fixed_shape(sizes: &[Value<'_>], most: i64) -> Result<(Vec<i64>, i64)> {
    let shape: Vec<i64> = sizes.iter().map(|size| size.constant(1, most)).collect::<Result<_>>()?;
    let count = shape.iter().try_fold(1, |count, size| Some(count * size).filter(|&it| it <= most));
    Ok((shape, count.ok_or_else(|| format!("this has more than {most} elements"))?))
}

impl<'k, 's> Frame<'k, 's> {
    pub fn predefined(&self, name: &str) -> Result<Value<'k>> {
        let (target, lanes) = (self.scope.kernel.target, self.scope.kernel.lanes());
        let [rows, vectors] = match target.processor {
            Processor::Cpu(cpu) => {
                let CpuSpec { tiles, lanes, .. } = CpuSpec::of(cpu);
                [tiles[0].rows, tiles[0].cols / lanes].map(i64::from)
            }
            Processor::Gpu { .. } => [GPU_TILE; 2],
        };
        Ok(match name {
            "True" | "False" => Value::Holds((name == "True").into()),
            "inf" => Value::Float(f64::INFINITY),
            "nan" => Value::Float(f64::NAN),
            "LANES" => Value::int(lanes),
            "TILE_ROWS" => Value::int(rows),
            "TILE_VECTORS" => Value::int(vectors),
            _ if let Some(dtype) = DType::from_name(name) => Value::Type(dtype),
            _ => {
                return Err(format!(
                    "`{name}` is not defined here; a name from a loop or a branch ends with it"
                )
                .into());
            }
        })
    }

    pub fn call(
        &mut self,
        name: &'s str,
        args: &[Expr<'s>],
        keywords: &[(&'s str, Expr<'s>)],
    ) -> Result<Value<'k>> {
        use Value::{Computed, Tuple};
        let (b, args) = (self.builder(), self.evaluate_all(args)?);
        let lanes = match keywords {
            [] => 1,
            [("lanes", lanes)] if name == "registers" => self.evaluate(lanes)?.lanes()?,
            [.., (keyword, _)] => {
                return Err(format!("`{name}` has no argument `{keyword}`").into());
            }
        };
        Ok(match (name, &args[..]) {
            ("min" | "max", [first, rest @ ..]) if !rest.is_empty() => {
                rest.iter().try_fold(first.clone(), |a, b| self.infix(name, &a, b))?
            }
            ("ceil_div", [a, b]) => {
                let raised = self.infix("+", a, &self.infix("-", b, &Value::int(1))?)?;
                self.infix("//", &raised, b)?
            }
            ("abs", [Value::Size(size)]) => Value::Size(size.max(-size)),
            (_, [_]) if let Some(op) = Unary::from_name(name) => self.apply(op.into(), &args)?,
            (_, [_]) if let Some(func) = Func::from_name(name) => {
                self.apply(Elementwise::Func(func), &args)?
            }
            ("fma", [_, _, _]) => {
                let args = self.unified(&args, true)?;
                Computed(args[0].fma(args[1], args[2]))
            }
            ("where", [flag, arms @ ..]) if arms.len() == 2 => {
                let (flag, own) =
                    (self.typed(flag, DType::Bool)?, self.unified(arms, false)?[0].ty);
                let ty = Type { lanes: own.lanes.max(flag.ty.lanes), ..own };
                let flag = self.fitted(&Computed(flag), Type { dtype: DType::Bool, ..ty })?;
                Computed(flag.select(self.fitted(&arms[0], ty)?, self.fitted(&arms[1], ty)?))
            }
            (_, [value]) if let Some(dtype) = DType::from_name(name) => self.cast(value, dtype)?,
            ("cast", [value, Value::Type(dtype)]) => self.cast(value, *dtype)?,

            ("splat", [value, lanes]) => Computed(
                self.fitted(value, Type { dtype: value.own_type()?, lanes: lanes.lanes()? })?,
            ),
            ("iota", [lanes]) => Computed(b.iota(DType::I64, lanes.lanes()?)),
            ("reduce_sum", [Computed(x)]) if x.ty.dtype != DType::Bool => {
                Computed(x.across_lanes(|a, b| a + b).lane(0))
            }
            ("reduce_max", [Computed(x)]) if x.ty.dtype != DType::Bool => {
                Computed(x.across_lanes(Val::max).lane(0))
            }
            ("reduce_min", [Computed(x)]) if x.ty.dtype != DType::Bool => {
                Computed(x.across_lanes(Val::min).lane(0))
            }

            ("registers", [Value::Type(dtype), sizes @ ..]) => {
                self.worker(name)?;
                let (shape, count) = fixed_shape(sizes, MAX_ITEMS)?;
                let vars = (0..count)
                    .map(|_| self.step().map(|()| b.var(b.zero(dtype.widened()).splat(lanes))));
                Value::Registers(Rc::new((vars.collect::<Result<_>>()?, shape)))
            }
            ("local", [Value::Type(dtype), sizes @ ..]) => {
                let shape: Vec<Dim> = sizes.iter().map(Value::extent).collect::<Result<_>>()?;
                let ([worker, workers], count) =
                    (self.worker(name)?, shape.iter().product::<Dim>());
                let buf = self.scope.kernel.scratch(stored(*dtype), workers * &count);
                Value::Memory(
                    Memory { buf, dtype: *dtype, shape, start: worker * count, is_writable: true }
                        .into(),
                )
            }
            ("shared", [Value::Type(dtype), sizes @ ..]) => {
                self.thread(name)?;
                let (shape, count) = fixed_shape(sizes, MAX_SHARED)?;
                let (buf, shape) = (
                    self.scope.kernel.shared(stored(*dtype), count),
                    shape.into_iter().map(Dim::from),
                );
                let memory = Memory {
                    buf,
                    dtype: *dtype,
                    shape: shape.collect(),
                    start: Dim::ZERO,
                    is_writable: true,
                };
                Value::Memory(memory.into())
            }
            ("thread", []) => Value::Size(self.thread(name)?),
            ("barrier", []) => self.thread(name).map(|_| b.barrier()).map(|()| Value::Nothing)?,

            ("unroll", [count]) => Value::tuple((0..count.constant(0, MAX_ITEMS)?).map(Value::int)),
            ("enumerate", [Tuple(items)]) => Value::tuple(
                (0..).zip(&**items).map(|(at, item)| Value::tuple([Value::int(at), item.clone()])),
            ),
            ("len", [Tuple(items)]) => Value::int(items.len() as i64),
            ("spatial" | "repeat", [_] | [_, _]) => {
                let (sizes, _) = fixed_shape(&args, MAX_ITEMS)?;
                let shape = if let [rows, cols] = sizes[..] { [rows, cols] } else { [1, sizes[0]] };
                Value::Mapping(
                    if name == "spatial" { spatial(shape) } else { repeat(shape) },
                    sizes.len(),
                )
            }
            ("on", [Value::Mapping(mapping, rank), worker]) => {
                let [row, col] = self.first_cell(mapping, worker)?;
                let cell = |[down, across]: [i64; 2]| match rank {
                    1 => Value::Size(&col + across),
                    _ => Value::tuple([&row + down, &col + across].map(Value::Size)),
                };
                Value::tuple(mapping.cells().into_iter().map(cell))
            }
            ("rows" | "cols", [Value::Mapping(mapping, 2), worker]) => {
                let (axis, first) =
                    (usize::from(name == "cols"), self.first_cell(mapping, worker)?);
                Value::tuple(
                    mapping
                        .offsets(axis)
                        .into_iter()
                        .map(|offset| Value::Size(&first[axis] + offset)),
                )
            }
            ("range" | "tasks" | "blocks", _) => {
                return Err(format!("`{name}` cannot be used here").into());
            }
            _ => {
                let given = Vec::from_iter(args.iter().map(Value::describe)).join(", ");
                return Err(format!("there is no function `{name}` of ({given})").into());
            }
        })
    }

    fn cast(&self, value: &Value<'k>, dtype: DType) -> Result<Value<'k>> {
        let own = if let Value::Float(_) = value { DType::F64 } else { value.own_type()? };
        Ok(Value::Computed(rounded(self.typed(value, own)?.cast(dtype.widened()), dtype)))
    }

    pub fn worker(&self, what: &str) -> Result<[Dim; 2]> {
        self.worker.clone().ok_or_else(|| {
            format!("`{what}` belongs within the loop over `tasks` or `blocks`").into()
        })
    }

    fn thread(&self, what: &str) -> Result<Dim> {
        self.thread
            .clone()
            .ok_or_else(|| format!("`{what}` belongs within a loop over `blocks`").into())
    }

    /// The row and the column of a worker's first cell, as indices whose bounds the prover knows.
    fn first_cell(&mut self, mapping: &Mapping, worker: &Value<'k>) -> Result<[Dim; 2]> {
        let last = mapping.workers() - 1;
        self.check(worker, &(last + 1).into())?;
        // A GPU's thread goes on after it has failed.
        let first = mapping.first(self.integer(&self.infix(
            "max",
            &self.infix("min", worker, &Value::int(last))?,
            &Value::int(0),
        )?)?);
        Ok([0, 1].map(|axis| match first[axis].as_const() {
            Some(known) => (known.to_int() as i64).into(),
            None => {
                let reach = mapping.offsets(axis).into_iter().max().unwrap_or(0);
                self.index(&(mapping.shape()[axis] - reach).into(), first[axis])
            }
        }))
    }
}
