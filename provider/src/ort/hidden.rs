//! Reads the two settings for which ONNX Runtime's C interface has a setter and no getter: a
//! session's thread count, and a run's terminate flag.
//!
//! No layout is assumed. A field is found by calling its setter on a scratch object, and seeing
//! which bytes take each value. If there is not exactly one such place, the setting counts as unset.

use std::cell::Cell;
use std::sync::LazyLock;

use anyshape_core::cancel;
use ort_sys::{OrtRunOptions, OrtSessionOptions};

/// The offset of the one field of `object` that holds each of `values` after `set` is called with it.
///
/// # Safety
///
/// `object` must be a live allocation from `malloc`, which C++'s `new` uses.
unsafe fn locate<O, T: Copy + PartialEq>(
    object: *mut O,
    values: [T; 3],
    set: impl Fn(T) -> bool,
) -> Option<usize> {
    // SAFETY: the caller ensures that the object came from `malloc`.
    let len = unsafe { allocation_size(object.cast()) };
    let mut offsets: Vec<usize> = (0..len / size_of::<T>()).map(|n| n * size_of::<T>()).collect();
    for value in values {
        let is_set = set(value);
        // SAFETY: the offset is aligned and within the allocation, and `T` is an integer. The read is
        // volatile since it may be of padding.
        offsets.retain(|&at| is_set && unsafe { read::<O, T>(object, at) } == value);
    }
    offsets.pop().filter(|_| offsets.is_empty())
}

/// # Safety
///
/// `object` must be alive, with room for a `T` at `offset`.
unsafe fn read<O, T>(object: *const O, offset: usize) -> T {
    // SAFETY: the caller ensures it.
    unsafe { object.byte_add(offset).cast::<T>().read_volatile() }
}

static THREADS: LazyLock<Option<usize>> = LazyLock::new(|| {
    let scratch = get!(CreateSessionOptions()).ok()?;
    let set = |count| call!(SetIntraOpNumThreads(scratch, count)).is_ok();
    // SAFETY: ONNX Runtime has just made the object with `new`.
    let offset = unsafe { locate(scratch, [0x1234, 7, 0], set) };
    invoke!(ReleaseSessionOptions(scratch));
    offset
});

static TERMINATE: LazyLock<Option<usize>> = LazyLock::new(|| {
    let scratch = get!(CreateRunOptions()).ok()?;
    let set = |flag: u8| match flag {
        0 => call!(RunOptionsUnsetTerminate(scratch)).is_ok(),
        _ => call!(RunOptionsSetTerminate(scratch)).is_ok(),
    };
    // SAFETY: ONNX Runtime has just made the object with `new`.
    let offset = unsafe { locate(scratch, [1, 0, 1], set) };
    invoke!(ReleaseRunOptions(scratch));
    offset
});

/// The count from `SetIntraOpNumThreads`, in which 0 is the default.
pub(super) fn intra_op_threads(options: *const OrtSessionOptions) -> Option<usize> {
    // SAFETY: the options are alive, and of the type in which the offset was found.
    THREADS.and_then(|offset| unsafe { read::<_, i32>(options, offset) }.try_into().ok())
}

/// The options of the run that this thread is working for, if it is known.
#[derive(Clone, Copy)]
pub struct RunOptions(*const OrtRunOptions);

// SAFETY: it is only used to read a flag that ONNX Runtime lets any thread set and read.
unsafe impl Send for RunOptions {}

thread_local! {
    static CURRENT: Cell<RunOptions> = const { Cell::new(RunOptions::NONE) };
}

impl RunOptions {
    /// Options whose flag is never set.
    pub const NONE: Self = Self(std::ptr::null());

    /// # Safety
    ///
    /// `options` must stay alive until this thread calls [`RunOptions::leave`].
    pub unsafe fn enter(options: *const OrtRunOptions) {
        CURRENT.set(Self(options));
    }

    pub fn leave() {
        CURRENT.set(Self::NONE);
    }

    /// The result must not be kept beyond the running callback.
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Runs `work`, which is cancelled soon after the run's terminate flag is set.
    pub fn watch<T>(self, work: impl FnOnce() -> T) -> T {
        fn is_terminated() -> bool {
            let Some(offset) = TERMINATE.filter(|_| !CURRENT.get().0.is_null()) else {
                return false;
            };
            // SAFETY: the run is still going, so its options are alive.
            unsafe { read::<_, u8>(CURRENT.get().0, offset) != 0 }
        }
        if self.0.is_null() {
            return work();
        }
        let outer = CURRENT.replace(self);
        let outcome = cancel::watch(None, Some(is_terminated), work);
        CURRENT.set(outer);
        outcome
    }
}

unsafe extern "C" {
    #[cfg_attr(target_os = "linux", link_name = "malloc_usable_size")]
    #[cfg_attr(target_os = "macos", link_name = "malloc_size")]
    #[cfg_attr(windows, link_name = "_msize")]
    fn allocation_size(object: *mut std::ffi::c_void) -> usize;
}
