//! Conversions at the C boundary: errors, strings, arrays and handles.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyshape_runtime::{Error, ErrorKind, Result};

pub type Status = i32;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

/// Runs `work`, and turns an error or a panic into a status.
pub(crate) fn guarded(work: impl FnOnce() -> Result<()>) -> Status {
    let result = catch_unwind(AssertUnwindSafe(work));
    let Err(error) = result.unwrap_or_else(|_| Err(Error::bug("it panicked"))) else { return 0 };
    LAST_ERROR.set(c_string(&error.to_string()));
    status_of(error.kind())
}

pub(crate) fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::File => 1,
        ErrorKind::Options | ErrorKind::Device => 2,
        ErrorKind::Inputs => 3,
        ErrorKind::Memory => 4,
        ErrorKind::Cancelled => 6,
        _ => 5,
    }
}

pub(crate) fn misuse(problem: impl ToString) -> Error {
    Error::new(ErrorKind::Inputs, problem)
}

pub(crate) fn non_null<T>(argument: Option<T>, what: &str) -> Result<T> {
    argument.ok_or_else(|| misuse(format!("{what} is NULL")))
}

/// Stores the result of `make` in the out-parameter `place`, or null if `make` fails.
pub(crate) fn create<T>(place: Option<&mut Handle<T>>, make: impl FnOnce() -> Result<T>) -> Status {
    guarded(|| {
        let place = non_null(place, "the place for the result")?;
        place.write(None);
        place.write(Some(Box::new(make()?)));
        Ok(())
    })
}

/// An out-parameter for a pointer that the caller will own. It may be uninitialised.
pub type Handle<T> = std::mem::MaybeUninit<Option<Box<T>>>;

/// Converts `text` to a C string, cut at its first NUL.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

/// Borrows a C string. `what` names it in the error for null.
///
/// # Safety
///
/// `start` must be null, or a C string that lives for `'a`.
pub(crate) unsafe fn string<'a>(start: *const c_char, what: &str) -> Result<&'a CStr> {
    // SAFETY: `start` is not null here, so by the caller's contract it is a C string.
    non_null((!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }), what)
}

/// Borrows a C string that must be UTF-8.
///
/// # Safety
///
/// `start` must be null, or a C string that lives for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: `string` has this function's own contract.
    unsafe { string(start, what) }?.to_str().map_err(|_| misuse(format!("{what} is not UTF-8")))
}

/// Borrows a C array. Null is an error unless `count` is 0.
///
/// # Safety
///
/// `start` must be null, or point to `count` aligned values that stay unchanged for `'a`.
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    } else if count.checked_mul(size_of::<T>()).is_none_or(|bytes| bytes > isize::MAX as usize) {
        return Err(misuse(format!("{what} is larger than any memory")));
    }
    // SAFETY: the pointer is not null and the size fits an `isize`. The caller vouches for the
    // values.
    non_null((!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, count) }), what)
}
