//! [`Node`] and [`Call`], through which an operator reads its inputs and attributes and writes its
//! outputs.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::{Mutex, OnceLock};

use crate::operator::caught;
use crate::{DType, Element, Error, Input, Output, Result, abi};

/// A node of a model: its attributes, and the types of its inputs.
pub struct Node {
    pub(crate) host: *const abi::Host,
    pub(crate) raw: *mut abi::Call,
}

/// One call of an operator. It has the methods of its [`Node`] too.
pub struct Call(pub(crate) Node);

impl std::ops::Deref for Call {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

/// Calls one of the host's functions for a node.
macro_rules! host {
    ($node:expr, $function:ident($($arg:expr),*)) => {{
        let Node { host, raw } = $node;
        // SAFETY: a node lives only within the function that the host gave both pointers to, and
        // never leaves its thread. Each argument is a number, or points to what the header asks for.
        unsafe { ((**host).$function)(*raw, $($arg),*) }
    }};
}

/// Turns a host's status into a result. The host has recorded the real error, and reports that one.
fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err("anyshape refused".into()) }
}

impl Node {
    /// The number of inputs.
    pub fn input_count(&self) -> usize {
        host!(self, input_count())
    }

    /// The element type of an input.
    pub fn dtype(&self, input: usize) -> Result<DType> {
        DType::from_code(self.raw_input(input)?.dtype)
    }

    /// The number of an input's axes.
    pub fn rank(&self, input: usize) -> Result<usize> {
        Ok(self.raw_input(input)?.rank)
    }

    /// The names of the attributes.
    pub fn attribute_names(&self) -> impl Iterator<Item = &str> {
        let names = (0..).map(|position| host!(self, attribute_name(position)));
        // SAFETY: the host returns null, which ends the iteration, or a C string that lasts as long
        // as the node.
        names
            .take_while(|name| !name.is_null())
            .flat_map(|name| unsafe { CStr::from_ptr(name) }.to_str())
    }

    /// The bytes of an attribute of any type, if the node has it.
    pub fn attribute_bytes(&self, name: &str) -> Result<Option<Input<'_, u8>>> {
        let (name, mut raw) = (CString::new(name)?, abi::Tensor::default());
        let found = host!(self, attribute(name.as_ptr(), &raw mut raw)) == 0;
        // SAFETY: `Input::new` needs a tensor with elements. An attribute has them, and lasts as
        // long as the node.
        found.then(|| unsafe { Input::new(raw) }).transpose()
    }

    /// An attribute that is a list or a tensor. ONNX's lists hold `i64` or `f32`.
    pub fn attribute<T: Element>(&self, name: &str) -> Result<Option<Input<'_, T>>> {
        let found = self.attribute_bytes(name)?;
        found.map(|bytes| bytes.typed(format_args!("the attribute `{name}`"))).transpose()
    }

    /// An attribute that is one integer.
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        self.single(name)
    }

    /// An attribute that is one number.
    pub fn float(&self, name: &str) -> Result<Option<f64>> {
        match self.attribute_bytes(name)?.map(|bytes| bytes.dtype()) {
            Some(DType::I64) => Ok(self.int(name)?.map(|number| number as f64)),
            Some(DType::F64) => self.single(name),
            _ => Ok(self.single::<f32>(name)?.map(f64::from)),
        }
    }

    /// An attribute that is text.
    pub fn text(&self, name: &str) -> Result<Option<&str>> {
        Ok(self.attribute(name)?.map(|bytes| str::from_utf8(bytes.elements())).transpose()?)
    }

    fn single<T: Element>(&self, name: &str) -> Result<Option<T>> {
        match self.attribute(name)?.as_deref() {
            None => Ok(None),
            Some(&[value]) => Ok(Some(value)),
            Some(_) => Err(format!("the attribute `{name}` must be one number").into()),
        }
    }

    fn raw_input(&self, position: usize) -> Result<abi::Tensor> {
        let mut raw = abi::Tensor::default();
        check(host!(self, input(position, &raw mut raw))).map(|()| raw)
    }

    pub(crate) fn set_signature(&self, signature: String) -> Result<()> {
        let signature = CString::new(signature)?;
        check(host!(self, set_signature(signature.as_ptr())))
    }

    pub(crate) fn fail(&self, message: &CStr) -> c_int {
        host!(self, fail(message.as_ptr()))
    }
}

impl Call {
    /// An input, which must hold `T`.
    pub fn input<T: Element>(&self, position: usize) -> Result<Input<'_, T>> {
        self.input_bytes(position)?.typed(format_args!("input {position}"))
    }

    /// The bytes of an input of any type.
    pub fn input_bytes(&self, position: usize) -> Result<Input<'_, u8>> {
        // SAFETY: `Input::new` needs a tensor with elements. A `Call` exists only within `run`,
        // where inputs have them and last for the whole call.
        self.raw_input(position).and_then(|raw| unsafe { Input::new(raw) })
    }

    /// The number of outputs.
    pub fn output_count(&self) -> usize {
        host!(&self.0, output_count())
    }

    /// Gives a value, once, to a size that only the signature's outputs name.
    pub fn set_size(&self, name: &str, size: usize) -> Result<()> {
        let name = CString::new(name)?;
        check(host!(&self.0, set_size(name.as_ptr(), size)))
    }

    /// An output, which must hold `T`. Ask for each one once, after setting the sizes in its shape.
    pub fn output<T: Element>(&self, position: usize) -> Result<Output<'_, T>> {
        self.output_bytes(position)?.typed(format_args!("output {position}"))
    }

    /// The bytes of an output of any type. The rules of [`Call::output`] apply.
    pub fn output_bytes(&self, position: usize) -> Result<Output<'_, u8>> {
        let mut raw = abi::Tensor::default();
        check(host!(&self.0, output(position, &raw mut raw)))?;
        // SAFETY: `Output::new` needs exclusive access. The host lends each output for the whole
        // call, and refuses to lend it twice.
        unsafe { Output::new(raw) }
    }

    /// Allocates `count` zeroed elements that last for the call, in memory that the model reuses.
    #[expect(clippy::mut_from_ref, reason = "each call gives other memory")]
    pub fn scratch<T: Element>(&self, count: usize) -> Result<&mut [T]> {
        let start = host!(&self.0, scratch(count.saturating_mul(size_of::<T>())));
        check(start.is_null().into())?;
        // SAFETY: the host returned new, zeroed memory of this size, aligned to 64 bytes, that
        // lasts for the call. Zero is a valid value of every element type.
        Ok(unsafe { std::slice::from_raw_parts_mut(start.cast(), count) })
    }

    /// The most threads that [`Call::parallel`] uses.
    pub fn threads(&self) -> usize {
        host!(&self.0, threads())
    }

    /// A counter for random numbers: how often the model was called before, or another number in
    /// each later iteration of a loop. Hash it to get values that vary and yet are repeatable.
    pub fn number(&self) -> u64 {
        host!(&self.0, call_number())
    }

    /// Runs `work` on each of `items`, such as the chunks of an output, on the model's threads.
    /// Taking an item locks, so each should be microseconds of work. It stops at the first error.
    pub fn parallel<I: IntoIterator<IntoIter: Send>>(
        &self,
        items: I,
        work: impl Fn(I::Item) -> Result<()> + Sync,
    ) -> Result<()> {
        type Drain<'a> = &'a (dyn Fn() + Sync);
        unsafe extern "C" fn task(drain: *mut c_void, _: usize, _: usize, _: usize) {
            // SAFETY: the host passes back the pointer to `drain` below, which lives until
            // `parallel` returns.
            unsafe { (*drain.cast::<Drain<'_>>())() }
        }

        let (items, failure) = (items.into_iter().fuse(), OnceLock::<Error>::new());
        let tasks = items.size_hint().1.map_or(self.threads(), |most| most.min(self.threads()));
        let items = Mutex::new(items);
        let next = || items.lock().ok().filter(|_| failure.get().is_none())?.next();
        let mut drain: Drain<'_> = &|| {
            if let Err(error) = caught(|| std::iter::from_fn(next).try_for_each(&work)) {
                failure.get_or_init(|| error);
            }
        };
        host!(&self.0, parallel(tasks, task, (&raw mut drain).cast()));
        failure.into_inner().map_or(Ok(()), Err)
    }
}
