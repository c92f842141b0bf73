//! A kernel's subscripts: loads and stores with their bounds checks and masks, registers, tuples and lanes.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Type, Val, Var};
use anyshape_program::WIDEST_ACCESS;
use anyshape_program::run::Fault;

use super::Result;
use super::syntax::Expr;
use super::value::{Frame, Memory, Value};
use crate::storage::{narrow, widen};

/// The elements that a subscript of a buffer picks.
struct Place<'k> {
    offset: Val<'k>,
    lanes: u16,
    mask: Option<Val<'k>>,
}

/// The position of a constant index among `count` items. A negative one counts from the end.
fn position(index: &Value<'_>, count: usize) -> Result<usize> {
    let count = count as i64;
    Ok(index.constant(-count, count - 1)?.rem_euclid(count) as usize)
}

fn need_rank(rank: usize, given: usize) -> Result<()> {
    if rank == given {
        Ok(())
    } else {
        Err(format!("this has {rank} axes, and not {given}").into())
    }
}

impl<'k, 's> Frame<'k, 's> {
    pub fn read(&mut self, object: &Expr<'s>, index: &[Expr<'s>]) -> Result<Value<'k>> {
        let b = self.builder();
        Ok(match (self.evaluate(object)?, index) {
            (Value::Memory(memory), _) => {
                self.worker("a load")?;
                let Place { offset, lanes, mask } = self.place(&memory, index)?;
                Value::Computed(widen(b.load(memory.buf, offset, lanes, mask), memory.dtype))
            }
            (Value::Registers(array), _) => Value::Computed(b.get(self.register(&array, index)?)),
            (Value::Tuple(items), [at]) => {
                items[position(&self.evaluate(at)?, items.len())?].clone()
            }
            (Value::Computed(vector), [at]) => Value::Computed(
                vector.lane(position(&self.evaluate(at)?, vector.ty.lanes.into())? as u16),
            ),
            (other, _) => return other.expected("a buffer or registers"),
        })
    }

    pub fn write(
        &mut self,
        object: &Expr<'s>,
        index: &[Expr<'s>],
        value: &Value<'k>,
    ) -> Result<()> {
        self.worker("a store")?;
        match self.evaluate(object)? {
            Value::Memory(memory) if memory.is_writable => {
                let Place { offset, lanes, mask } = self.place(&memory, index)?;
                let value = self.fitted(value, Type { dtype: memory.dtype.widened(), lanes })?;
                self.builder().store(memory.buf, offset, narrow(value, memory.dtype), mask);
                Ok(())
            }
            Value::Memory(_) => Err("an input cannot be written".into()),
            Value::Registers(array) => {
                let var = self.register(&array, index)?;
                self.set(var, value)
            }
            other => other.expected("a buffer or registers"),
        }
    }

    pub fn set(&self, var: Var, value: &Value<'k>) -> Result<()> {
        let b = self.builder();
        self.fitted(value, b.get(var).ty).map(|value| b.set(var, value))
    }

    fn register(
        &mut self,
        (vars, shape): &(Vec<Var>, Vec<i64>),
        index: &[Expr<'s>],
    ) -> Result<Var> {
        need_rank(shape.len(), index.len())?;
        let mut flat = 0;
        for (at, &size) in self.evaluate_all(index)?.iter().zip(shape) {
            if at.as_const().is_none() {
                return Err("an index into registers must be constant: loop over `unroll`".into());
            }
            flat = flat * size as usize + position(at, size as usize)?;
        }
        Ok(vars[flat])
    }

    /// Fails the call unless `index` is within `size`. Returns whether it is, unless that is proved.
    pub fn check(&self, index: &Value<'k>, size: &Dim) -> Result<Option<Val<'k>>> {
        if matches!(index, Value::Size(at) if self.scope.facts.proves(&at.within(size))) {
            return Ok(None);
        }
        // One unsigned comparison tests both ends.
        let at = self.integer(index)?;
        let is_inside = at.bitcast(DType::U64).lt(self.scope.int(size).bitcast(DType::U64));
        self.fail_if(!is_inside, Fault::Index(size.clone()), at);
        Ok(Some(is_inside))
    }

    /// The start and the length of `start:stop`.
    fn slice(&mut self, [start, stop]: &[Expr<'s>; 2]) -> Result<(Value<'k>, u16)> {
        let first = self.evaluate(start)?;
        let length = match stop {
            Expr::Infix("+", parts) if parts[0] == *start => self.evaluate(&parts[1])?,
            _ => {
                let end = self.evaluate(stop)?;
                self.infix("-", &end, &first)?
            }
        };
        Ok((first, length.lanes()?))
    }

    fn place(&mut self, memory: &Memory, index: &[Expr<'s>]) -> Result<Place<'k>> {
        need_rank(memory.shape.len(), index.len())?;
        let (b, mut lanes, mut masks) = (self.builder(), 1, Vec::new());
        let (mut symbolic, mut computed) = (memory.start.clone(), None);
        for (axis, (expr, size)) in index.iter().zip(&memory.shape).enumerate() {
            let (at, is_inside) = match expr {
                Expr::Slice(bounds) if axis + 1 == index.len() => {
                    let at;
                    (at, lanes) = self.slice(bounds)?;
                    let is_inside = self.vector(&at, size, lanes, &mut masks)?;
                    (at, is_inside)
                }
                _ => {
                    let at = self.evaluate(expr)?;
                    let is_inside = self.check(&at, size)?;
                    (at, is_inside)
                }
            };
            // A GPU's thread goes on after it has failed, and must not use the index.
            masks.extend(is_inside.filter(|_| b.is_gpu()));
            let stride: Dim = memory.shape[axis + 1..].iter().product();
            match at {
                Value::Size(at) => symbolic = symbolic + at * stride,
                _ => {
                    computed = Some(
                        computed.unwrap_or(b.index(0))
                            + self.integer(&at)? * self.scope.int(&stride),
                    )
                }
            }
        }
        let mut offset = self.scope.int(&symbolic) + computed.unwrap_or(b.index(0));
        let mask = masks.into_iter().reduce(|a, b| a & b);
        // A GPU moves a whole vector at once only if it is aligned.
        let alignment = i64::from(lanes).min((WIDEST_ACCESS / memory.dtype.size()) as i64);
        if b.is_gpu()
            && (computed.is_some()
                || !self.scope.facts.proves(&symbolic.modulo(alignment).equals(0)))
        {
            offset = offset + b.iota(DType::I64, lanes);
        }
        Ok(Place { offset, lanes, mask })
    }

    /// Masks the lanes past the end of the axis, and fails if `start` is negative. Returns whether it is not, unless
    /// that is proved.
    fn vector(
        &self,
        start: &Value<'k>,
        size: &Dim,
        lanes: u16,
        masks: &mut Vec<Val<'k>>,
    ) -> Result<Option<Val<'k>>> {
        let (first, facts) = (self.integer(start)?, &self.scope.facts);
        let symbolic = if let Value::Size(start) = start { Some(start) } else { None };
        if !symbolic.is_some_and(|start| facts.proves(&(start + i64::from(lanes)).le(size))) {
            masks.push(self.builder().first_lanes(self.scope.int(size) - first, lanes));
        }
        if symbolic.is_some_and(|start| facts.proves(&start.ge(0))) {
            return Ok(None);
        }
        self.fail_if(first.lt(0), Fault::Index(size.clone()), first);
        Ok(Some(first.ge(0)))
    }
}
