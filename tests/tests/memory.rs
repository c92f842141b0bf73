//! What the process holds on to, and how the work of a compile grows. It is a program of its own, since it counts every allocation.
#![cfg(target_os = "linux")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyshape::DType::F32;
use anyshape::{Backend, Model, Options, Tensor};
use anyshape_onnx::write::Writer;
use anyshape_tests::{call, compile, inputs, parse};

/// Held by each test, since they measure the whole process.
static ALONE: Mutex<()> = Mutex::new(());

/// The bytes that are held, and all that have been asked for.
struct Counting(AtomicUsize, AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0), AtomicUsize::new(0));

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        self.1.fetch_add(layout.size(), Relaxed);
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
    let _alone = ALONE.lock();
    let graph = parse(
        "%a: f32[i] = input a\n %b: f32[j] = input b\n %c: f32[k] = input c
         %all = concat %a, %b, %c axis 0\n %y = softmax %all\n output y = %y",
    );
    let model = compile(&graph, &Options::new());
    model.wait_until_optimized().unwrap();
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

#[derive(Debug)]
struct Held {
    /// Bytes from `malloc`, which has LLVM's too.
    heap: usize,
    /// Bytes that may be run, and that are not a library's.
    code: usize,
    mappings: usize,
    threads: usize,
    files: usize,
}

fn held() -> Held {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let code = |line: &str| {
        let [range, "r-xp", _, _, "0"] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    let count = |folder| fs::read_dir(folder).unwrap().count();
    // SAFETY: it only reads the allocator's counters.
    let heap = unsafe { libc::mallinfo2() };
    Held {
        heap: heap.uordblks + heap.hblkhd,
        code: maps.lines().filter_map(code).sum(),
        mappings: maps.lines().count(),
        threads: count("/proc/self/task"),
        files: count("/proc/self/fd"),
    }
}

#[test]
fn a_thousand_models_leave_nothing_behind() {
    let (_alone, folder) = (ALONE.lock(), tempfile::tempdir().unwrap());
    // No two are the same, so that nothing can be shared. Each call is large enough for two threads.
    let load = |number: usize| {
        let graph = parse(&format!(
            "%x: f32[n, 64] = input x\n %w: f32[64] = random seed {number} scale 1
             %k: f32[] = fill {number}\n %p = mul %x, %w\n %y = add %p, %k\n output y = %y"
        ));
        let backend = if number.is_multiple_of(4) { Backend::Llvm } else { Backend::Cranelift };
        let mut model = compile(&graph, &Options::new().backend(backend));
        if number.is_multiple_of(3) {
            model.save(folder.path().join("saved")).unwrap();
            model = Model::load(folder.path().join("saved")).unwrap();
        }
        call(&model, &inputs(&graph, &[300])).unwrap();
        model
    };
    (0..50).map(load).for_each(drop);
    let before = held();
    let kept = load(50);
    assert!(held().code > before.code, "the count of code misses a model's");
    drop(kept);
    (51..1051).map(load).for_each(drop);
    let after = held();
    // The allocator keeps a few blocks for each thread, and the system a few stacks.
    let is_flat = after.heap < before.heap + 32_000 && after.mappings < before.mappings + 16;
    let is_same = after.code == before.code && after.files == before.files;
    assert!(is_flat && is_same && after.threads <= before.threads, "{before:?}, then {after:?}");
}

/// A model of `n` parts, whose output is `x{n}`.
type Family = fn(usize) -> Writer;

/// Inputs `in0` to `in{n - 1}`, each with a length of its own.
fn many_lengths(n: usize) -> Writer {
    (0..n).fold(Writer::new(17), |model, k| model.input(&format!("in{k}"), F32, &format!("n{k}")))
}

const FAMILIES: [(&str, Family); 4] = [
    ("a wide concatenation", |n| {
        let names: Vec<_> = (0..n).map(|k| format!("in{k}")).collect();
        many_lengths(n).node("Concat", &names.join(", "), &format!("x{n}"), &[("axis", 0.into())])
    }),
    ("many sizes that broadcast", |n| {
        let add =
            |model: Writer, k| model.op("Add", &format!("x{k}, in{k}"), &format!("x{}", k + 1));
        (0..n).fold(many_lengths(n).op("Relu", "in0", "x0"), add)
    }),
    ("many guards", |n| {
        let multiply = |model: Writer, k| {
            let model = model.op("MatMul", &format!("in0, in{k}"), &format!("dot{k}"));
            model.op("Add", &format!("x{k}, dot{k}"), &format!("x{}", k + 1))
        };
        (0..n).fold(many_lengths(n).op("Relu", "in0", "x0"), multiply)
    }),
    ("a chain of slices", |n| {
        let start = Writer::new(17).input("x0", F32, "n").ints("zero", &[0]).ints("one", &[1]);
        (0..n).fold(start.ints("last", &[-1]).ints("end", &[i64::MAX]), |model, k| {
            let model = model.op("Slice", &format!("x{k}, one, end"), &format!("a{k}"));
            let model = model.op("Slice", &format!("x{k}, zero, last"), &format!("b{k}"));
            model.op("Sub", &format!("a{k}, b{k}"), &format!("x{}", k + 1))
        })
    }),
];

/// Nearly every step of the compiler allocates, so the bytes that it asks for measure its work.
#[test]
fn the_work_of_a_compile_is_linear_in_the_graph() {
    let _alone = ALONE.lock();
    let growth = FAMILIES.map(|(name, family)| {
        let [small, large] = [50, 500].map(|n| {
            let (file, before) = (family(n).output(&format!("x{n}")).bytes(), HEAP.1.load(Relaxed));
            Options::new().backend(Backend::Cranelift).load_bytes(&file).unwrap();
            HEAP.1.load(Relaxed) - before
        });
        (name, large / small)
    });
    // The tree of a concatenation adds a logarithm. Quadratic work would give 100.
    assert!(growth.iter().all(|&(_, factor)| factor < 20), "ten times the graph takes {growth:?}");
}
