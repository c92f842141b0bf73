//! The host's state during one call of an operator's shape function or run function: its inputs and
//! attributes, and the outputs and scratch that it has requested.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use anyshape_core::dim::Atom;
use anyshape_core::{AlignedBytes, DType, Sym, Tensor, TensorType};
use anyshape_plugin::abi;
use anyshape_program::{Attributes, Native, NativeCall, run};

use super::NativeContext;

type Result<T> = std::result::Result<T, String>;

pub struct Session<'a> {
    stage: Stage<'a>,
    attributes: &'a Attributes,
    names: OnceCell<Vec<CString>>,
    /// The signature that the shape function set.
    pub signature: RefCell<Option<String>>,
    /// The first error. This is the only field that other threads may set.
    pub failure: OnceLock<String>,
}

enum Stage<'a> {
    Shapes(&'a [TensorType]),
    Run(Run<'a>),
}

pub struct Run<'a> {
    pub context: NativeContext<'a>,
    native: &'a Native,
    call: NativeCall<'a>,
    inputs: Vec<Tensor>,
    /// The value of each size that only the operator's outputs name, once it is set.
    sizes: Vec<OnceCell<i64>>,
    outputs: Vec<OnceCell<(Vec<usize>, AlignedBytes)>>,
    scratch: RefCell<Vec<AlignedBytes>>,
}

fn abi_tensor(dtype: DType, shape: &[usize], data: *mut u8) -> abi::Tensor {
    let count = if shape.contains(&0) { 0 } else { shape.iter().product() };
    let (rank, shape) = (shape.len(), shape.as_ptr());
    abi::Tensor { dtype: dtype.onnx_number(), rank, shape, count, data: data.cast() }
}

impl<'a> Session<'a> {
    fn new(stage: Stage<'a>, attributes: &'a Attributes) -> Self {
        let (names, signature, failure) = Default::default();
        Self { stage, attributes, names, signature, failure }
    }

    pub fn for_shapes(types: &'a [TensorType], attributes: &'a Attributes) -> Self {
        Self::new(Stage::Shapes(types), attributes)
    }

    pub fn for_run(
        native: &'a Native,
        call: NativeCall<'a>,
        context: NativeContext<'a>,
    ) -> Result<Self> {
        let aligned =
            |input: &Tensor| match input.start().addr().is_multiple_of(input.dtype().size()) {
                true => Ok(input.clone()),
                false => input.clone().detached().map_err(|error| error.to_string()),
            };
        let run = Run {
            context,
            native,
            call,
            inputs: call.args.iter().map(aligned).collect::<Result<_>>()?,
            sizes: native.sizes.iter().map(|_| OnceCell::new()).collect(),
            outputs: call.results.iter().map(|_| OnceCell::new()).collect(),
            scratch: RefCell::default(),
        };
        Ok(Self::new(Stage::Run(run), &native.attributes))
    }

    pub fn run(&self) -> Result<&Run<'a>> {
        match &self.stage {
            Stage::Run(run) => Ok(run),
            Stage::Shapes(_) => Err("a shape function asked for what only a call has".into()),
        }
    }

    pub fn input_count(&self) -> usize {
        match &self.stage {
            Stage::Shapes(types) => types.len(),
            Stage::Run(run) => run.inputs.len(),
        }
    }

    pub fn input(&self, position: usize) -> Result<abi::Tensor> {
        let found = match &self.stage {
            Stage::Shapes(types) => types.get(position).map(|ty| abi::Tensor {
                dtype: ty.dtype.onnx_number(),
                rank: ty.shape.len(),
                ..Default::default()
            }),
            Stage::Run(run) => {
                run.inputs.get(position).map(|x| abi_tensor(x.dtype(), x.shape(), x.start()))
            }
        };
        found
            .ok_or_else(|| format!("it asked for input {position}, but has {}", self.input_count()))
    }

    pub fn attribute_name(&self, position: usize) -> Option<&CStr> {
        let names =
            || self.attributes.keys().flat_map(|name| CString::new(name.as_str())).collect();
        self.names.get_or_init(names).get(position).map(CString::as_c_str)
    }

    pub fn attribute(&self, name: &str) -> Option<abi::Tensor> {
        self.attributes.get(name).map(|x| abi_tensor(x.dtype(), x.shape(), x.start()))
    }

    pub fn into_outputs(self) -> Result<Vec<Tensor>> {
        let Stage::Run(Run { call, outputs, .. }) = self.stage else { return Ok(Vec::new()) };
        let outputs =
            outputs.into_iter().zip(call.results).enumerate().map(|(position, (output, ty))| {
                let unwritten = || format!("it did not write output {position}");
                let (shape, bytes) = output.into_inner().ok_or_else(unwritten)?;
                Tensor::from_aligned(ty.dtype, &shape, bytes).map_err(|error| error.to_string())
            });
        outputs.collect()
    }
}

impl Run<'_> {
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    pub fn set_size(&self, name: &str, size: usize) -> Result<()> {
        let position = self.native.sizes.iter().position(|own| own == name);
        let position =
            position.ok_or_else(|| format!("`{name}` is not a size that only its outputs have"))?;
        let size = i64::try_from(size).map_err(|_| format!("{size} is too large for `{name}`"))?;
        self.sizes[position].set(size).map_err(|_| format!("it set `{name}` twice"))
    }

    pub fn output(&self, position: usize) -> Result<abi::Tensor> {
        let missing = || format!("it asked for output {position}, but has {}", self.outputs.len());
        let ty = self.call.results.get(position).ok_or_else(missing)?;
        let mut syms = self.call.syms.to_vec();
        for (size, name) in self.sizes.iter().zip(&self.native.sizes) {
            let own = Atom::Sym(Sym::new(syms.len()));
            if size.get().is_none() && ty.shape.iter().any(|dim| dim.mentions(|atom| *atom == own))
            {
                return Err(format!("it asked for output {position} before it set `{name}`"));
            }
            syms.push(size.get().copied().unwrap_or(0));
        }
        let no_size = |_| format!("a size of output {position} is negative or overflows");
        let shape = run::sizes(&ty.shape, &syms).map_err(no_size)?;
        let bytes = self.zeros(ty.dtype, &shape)?;
        // The shape and the bytes are on the heap, so these pointers survive moving their owners.
        let tensor = abi_tensor(ty.dtype, &shape, bytes.start());
        let kept = self.outputs[position].set((shape, bytes));
        kept.map(|()| tensor).map_err(|_| format!("it asked for output {position} twice"))
    }

    pub fn scratch(&self, bytes: usize) -> Result<*mut u8> {
        Ok(self.scratch.borrow_mut().push_mut(self.zeros(DType::U8, &[bytes])?).start())
    }

    fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<AlignedBytes> {
        let mut bytes =
            self.context.memory.for_tensor(dtype, shape).map_err(|error| error.to_string())?;
        bytes.fill(0);
        Ok(bytes)
    }
}
