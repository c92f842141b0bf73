//! What the process holds on to. It is a program of its own, since it counts every allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyshape::{Options, Tensor};
use anyshape_tests::{call, compile, parse};

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn a_hundred_thousand_signatures_leave_memory_flat() {
    let graph = parse(
        "%a: f32[i] = input a\n %b: f32[j] = input b\n %c: f32[k] = input c
         %all = concat %a, %b, %c axis 0\n %y = softmax %all\n output y = %y",
    );
    let model = compile(&graph, &Options::new());
    let zeros: Vec<Tensor> = (0..50).map(|n| Tensor::new(&[n], &vec![0f32; n]).unwrap()).collect();
    let peak_over = |signatures: std::ops::Range<usize>| {
        let held = signatures.map(|n| {
            call(&model, &[n % 50, n / 50 % 50, n / 2500].map(|size| zeros[size].clone())).unwrap();
            HEAP.0.load(Relaxed)
        });
        held.max().unwrap()
    };
    let (early, late) = (peak_over(0..2_000), peak_over(2_000..100_000));
    assert_eq!(model.stats().plan_misses, 100_000);
    assert!(late < early + 20_000, "from {early} to {late} bytes");
}
