//! The values of a kernel while it is lowered, and the state in which its statements run.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use anyshape_core::{Cond, DType, Dim, Scalar};
use anyshape_loops::{Buf, Builder, Type, Val, Var};
use anyshape_program::run::Fault;
use rustc_hash::FxHashMap;

use super::Result;
use crate::gpu::mapping::Mapping;
use crate::scope::Scope;

/// The most values that are evaluated for one kernel, with its loops unrolled.
const MAX_STEPS: usize = 1 << 18;

/// The most items of a tuple, registers in an array, or cells of one worker.
pub const MAX_ITEMS: i64 = 1024;

#[derive(Clone)]
pub enum Value<'k> {
    /// An integer that follows from sizes and loop indices, which may be a constant.
    Size(Dim),
    /// A bool that follows from sizes and loop indices.
    Holds(Cond),
    /// A float literal, which takes the type of the value beside it.
    Float(f64),
    /// A scalar or a vector that the kernel computes.
    Computed(Val<'k>),
    Tuple(Rc<[Value<'k>]>),
    Type(DType),
    Memory(Rc<Memory>),
    /// An array of variables, and its shape.
    Registers(Rc<(Vec<Var>, Vec<i64>)>),
    /// A task mapping, and its number of axes.
    Mapping(Mapping, usize),
    /// What a call that only has an effect gives.
    Nothing,
}

/// An input, an output, or a local or shared buffer.
pub struct Memory {
    pub buf: Buf,
    /// The type of the elements, before they are widened.
    pub dtype: DType,
    pub shape: Vec<Dim>,
    /// The offset of the first element.
    pub start: Dim,
    pub is_writable: bool,
}

#[derive(Clone)]
pub enum Binding<'k> {
    Fixed(Value<'k>),
    /// A variable that a loop or a branch assigns to.
    Mutable(Var),
}

/// What all the blocks of one kernel share.
pub struct Progress {
    pub line: Cell<usize>,
    pub steps: Cell<usize>,
    /// About how many values all the tasks compute.
    pub work: RefCell<Dim>,
}

/// The state within one block of statements.
#[derive(Clone)]
pub struct Frame<'k, 's> {
    pub scope: Scope<'k>,
    pub names: FxHashMap<&'s str, Binding<'k>>,
    pub kernel_name: &'s str,
    /// Within the parallel loop: this worker's number among all that have local buffers, and their count.
    pub worker: Option<[Dim; 2]>,
    /// Within a loop over `blocks`, the thread's number.
    pub thread: Option<Dim>,
    /// About how often the block runs.
    pub runs: Dim,
    pub progress: Rc<Progress>,
}

impl<'k> Value<'k> {
    pub fn int(number: i64) -> Self {
        Self::Size(number.into())
    }

    pub fn tuple(items: impl IntoIterator<Item = Self>) -> Self {
        Self::Tuple(items.into_iter().collect())
    }

    /// Says what this is, for an error.
    pub fn describe(&self) -> String {
        match self {
            Self::Size(size) => size
                .as_const()
                .map_or("an integer that is not constant".into(), |it| it.to_string()),
            Self::Holds(_) => "a bool".into(),
            Self::Float(number) => format!("{number:?}"),
            Self::Computed(value) => format!("a value of {}", value.ty),
            Self::Tuple(items) => format!("a tuple of {}", items.len()),
            Self::Type(dtype) => format!("the type {dtype}"),
            Self::Memory(_) => "a buffer".into(),
            Self::Registers(_) => "an array of registers".into(),
            Self::Mapping(..) => "a task mapping".into(),
            Self::Nothing => "nothing".into(),
        }
    }

    pub fn expected<T>(&self, wanted: &str) -> Result<T> {
        Err(format!("expected {wanted}, found {}", self.describe()).into())
    }

    pub fn as_const(&self) -> Option<i64> {
        if let Self::Size(size) = self { size.as_const() } else { None }
    }

    /// A constant from `least` to `most`.
    pub fn constant(&self, least: i64, most: i64) -> Result<i64> {
        let found = self.as_const().filter(|it| (least..=most).contains(it));
        found.map_or_else(|| self.expected(&format!("a constant from {least} to {most}")), Ok)
    }

    /// The number of lanes of a vector.
    pub fn lanes(&self) -> Result<u16> {
        let found = self.as_const().filter(|it| matches!(it, 1 | 2 | 4 | 8 | 16));
        found.map_or_else(|| self.expected("1, 2, 4, 8 or 16 lanes"), |lanes| Ok(lanes as u16))
    }

    /// A size that is the same in all tasks. A negative one counts as 0.
    pub fn extent(&self) -> Result<Dim> {
        match self {
            Self::Size(size) if !size.has_indices() => Ok(size.max(0)),
            other => other.expected("a size that follows from the shapes"),
        }
    }

    /// The type that it has in a variable, or beside values of no type.
    pub fn own_type(&self) -> Result<DType> {
        match self {
            Self::Size(_) => Ok(DType::I64),
            Self::Holds(_) => Ok(DType::Bool),
            Self::Float(_) => Ok(DType::F32),
            Self::Computed(value) => Ok(value.ty.dtype),
            other => other.expected("a number"),
        }
    }
}

impl<'k> Frame<'k, '_> {
    pub fn builder(&self) -> &'k Builder {
        self.scope.builder()
    }

    /// Counts one evaluation.
    pub fn step(&self) -> Result<()> {
        self.progress.steps.update(|steps| steps + 1);
        let problem = "with its loops unrolled, the kernel is too long";
        if self.progress.steps.get() > MAX_STEPS { Err(problem.into()) } else { Ok(()) }
    }

    /// `value` with its own type.
    pub fn computed(&self, value: &Value<'k>) -> Result<Val<'k>> {
        self.typed(value, value.own_type()?)
    }

    /// `value` as a `dtype`. Only a literal or a size changes its type without a cast.
    pub fn typed(&self, value: &Value<'k>, dtype: DType) -> Result<Val<'k>> {
        let fits =
            |size: i64| !dtype.is_int() || Scalar::int(dtype, size.into()).to_int() == size.into();
        match value {
            Value::Computed(value) if value.ty.dtype == dtype => Ok(*value),
            Value::Size(size) if dtype != DType::Bool && size.as_const().is_none_or(fits) => {
                Ok(self.scope.int(size).cast(dtype))
            }
            Value::Holds(cond) if dtype == DType::Bool => Ok(self.scope.flag(cond)),
            Value::Float(number) if dtype.is_float() => {
                Ok(self.builder().constant(Scalar::float(dtype, *number)))
            }
            other => other.expected(&format!("a value of {dtype}")),
        }
    }

    /// `value` as exactly this type. A scalar fills every lane.
    pub fn fitted(&self, value: &Value<'k>, ty: Type) -> Result<Val<'k>> {
        let typed = self.typed(value, ty.dtype)?;
        let fits = typed.ty.lanes == 1 || typed.ty == ty;
        if fits { Ok(typed.splat(ty.lanes)) } else { value.expected(&format!("a value of {ty}")) }
    }

    /// A scalar integer of any type, as an `i64`.
    pub fn integer(&self, value: &Value<'k>) -> Result<Val<'k>> {
        let computed = self.computed(value)?;
        let is_integer = computed.ty.lanes == 1 && computed.ty.dtype.is_int();
        if is_integer { Ok(computed.cast(DType::I64)) } else { value.expected("an integer") }
    }

    /// Fails the call where `flag` is set.
    pub fn fail_if(&self, flag: Val<'k>, fault: Fault, detail: Val<'k>) {
        let (b, place) =
            (self.builder(), format!("{}, line {}", self.kernel_name, self.progress.line.get()));
        b.when(flag.any(), || b.fail(self.scope.kernel.status_at(place.into(), fault), detail));
    }

    /// A frame for a block in which `flag` is known to be `is_set`.
    pub fn given(&self, flag: &Value<'k>, is_set: bool) -> Self {
        let mut inner = self.clone();
        if let Value::Holds(cond) = flag {
            inner.scope.facts.assume(&if is_set { cond.clone() } else { !cond.clone() });
        }
        inner
    }

    /// A new index, whose `value` is below `extent`.
    pub fn index(&mut self, extent: &Dim, value: Val<'k>) -> Dim {
        let index;
        (self.scope, index) = self.scope.at(extent, value);
        index
    }
}
