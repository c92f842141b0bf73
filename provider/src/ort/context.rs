//! The inputs, outputs and thread pool of one call of a partition.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use anyshape::{Error, Result, Strings};
use ort_sys::{OrtKernelContext, OrtValue};

use super::{Value, contained};

pub struct KernelContext<'c>(*mut OrtKernelContext, PhantomData<&'c ()>);

impl<'c> KernelContext<'c> {
    /// # Safety
    ///
    /// `context` must be alive for `'c`.
    pub unsafe fn new(context: *mut OrtKernelContext) -> Self {
        Self(context, PhantomData)
    }

    pub fn input(&self, position: usize) -> Result<Value<'c>> {
        Ok(Value(get!(KernelContext_GetInput(self.0, position))?, PhantomData))
    }

    fn allocate(&self, position: usize, shape: &[usize]) -> Result<*mut OrtValue> {
        let sizes = Vec::from_iter(shape.iter().map(|&size| size as i64));
        let value = get!(KernelContext_GetOutput(self.0, position, sizes.as_ptr(), sizes.len()))?;
        (!value.is_null()).then_some(value).ok_or_else(|| Error::bug("an output has no memory"))
    }

    /// The memory of an output of numbers, with ONNX's number for their type. It lives for `'c`, and
    /// may be an input's if the caller has bound both to one buffer.
    pub fn output(&self, position: usize, shape: &[usize]) -> Result<(i32, *mut [u8])> {
        let value = self.allocate(position, shape)?;
        let (start, len) = (get!(GetTensorMutableData(value))?, get!(GetTensorSizeInBytes(value))?);
        let start = if len == 0 { std::ptr::dangling_mut::<u64>().cast() } else { start.cast() };
        Ok((Value(value, PhantomData).ty()?.0, std::ptr::slice_from_raw_parts_mut(start, len)))
    }

    pub fn set_strings(&self, position: usize, strings: &Strings) -> Result<()> {
        let value = self.allocate(position, strings.shape())?;
        for (index, item) in strings.as_slice().iter().enumerate() {
            let room = get!(GetResizedStringTensorElementBuffer(value, index, item.len()))?;
            // SAFETY: the element was just given this length.
            unsafe { room.cast::<u8>().copy_from(item.as_ptr(), item.len()) };
        }
        Ok(())
    }

    /// Runs `work` while the other `threads - 1` threads of ONNX Runtime's pool sleep. They would
    /// otherwise spin, on the cores that our own workers need.
    pub fn with_pool_asleep<T: Send + Sync, W: FnOnce() -> Result<T> + Send>(
        &self,
        threads: usize,
        work: W,
    ) -> Result<T> {
        // Each worker blocks in one task, so one more than they can take leaves a task for the caller.
        let (caller, tasks) = (thread::current().id(), threads + 1);
        let (work, outcome, started) =
            (Mutex::new(Some(work)), OnceLock::new(), AtomicUsize::new(0));
        self.parallel_for(tasks, &|| {
            // A larger pool may take every task, and then the last to start must do the work.
            let is_last = started.fetch_add(1, Relaxed) + 1 == tasks;
            let take = || work.lock().unwrap_or_else(PoisonError::into_inner).take();
            match (is_last || thread::current().id() == caller).then(take).flatten() {
                Some(work) => _ = outcome.set(contained(work)),
                None => _ = outcome.wait(),
            }
        })?;
        outcome.into_inner().unwrap_or_else(|| Err(Error::bug("ONNX Runtime ran no task")))
    }

    /// Calls `task` this many times on ONNX Runtime's pool and this thread.
    fn parallel_for<F: Fn() + Sync>(&self, count: usize, task: &F) -> Result<()> {
        unsafe extern "C" fn run<F: Fn()>(task: *mut c_void, _: usize) {
            // SAFETY: it is the pointer passed below, and that call waits for every task.
            unsafe { (*task.cast::<F>())() }
        }
        let task = std::ptr::from_ref(task).cast_mut().cast();
        call!(KernelContext_ParallelFor(self.0, run::<F>, count, 0, task))
    }
}
