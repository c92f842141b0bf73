use crate::dense::Dense;
use crate::harness::op;

#[test]
fn windows_at_every_size_padding_and_rounding() {
    for (kernel, stride, dilation, pad) in [(2, 2, 1, 0), (3, 2, 1, 1), (2, 3, 1, 1), (3, 2, 2, 1)]
    {
        let span: i64 = (kernel - 1) * dilation + 1;
        for (size, ceil) in (span.max(3)..9).flat_map(|size| [(size, 0), (size, 1)]) {
            let x = Dense::mixed(&[1, 2, size as usize], size as u64);
            // Rounding up admits a window that overhangs by less than a stride.
            let fits =
                |start: &i64| start + span <= size + pad + ceil * (stride - 1) && *start < size;
            let starts: Vec<i64> =
                (0..).map(|place| place * stride - pad).take_while(fits).collect();
            let expect = |reduce: &dyn Fn(Vec<f64>, f64) -> f64| {
                let pooled = Dense::from_fn(&[1, 2, starts.len()], |i| {
                    let taps = (0..kernel).map(|k| starts[i[2]] + k * dilation);
                    let inside = taps.clone().filter(|at| (0..size).contains(at));
                    let values = inside.map(|at| x.at(&[0, i[1], at as usize])).collect();
                    reduce(values, taps.filter(|&at| at < size + pad).count() as f64)
                });
                pooled.text()
            };
            let pool = |name| {
                let case = op(name, 22).with("kernel_shape", [kernel]).with("strides", [stride]);
                case.with("dilations", [dilation]).with("pads", [pad, pad]).with("ceil_mode", ceil)
            };
            let (x, total) = (x.text(), |values: &[f64]| values.iter().sum::<f64>());
            pool("MaxPool")
                .check(&[&x], &[&expect(&|v, _| v.into_iter().fold(f64::MIN, f64::max))]);
            pool("AveragePool").check(&[&x], &[&expect(&|v, _| total(&v) / v.len() as f64)]);
            pool("AveragePool")
                .with("count_include_pad", 1)
                .check(&[&x], &[&expect(&|v, padded| total(&v) / padded)]);
            pool("LpPool")
                .with("p", 1)
                .check(&[&x], &[&expect(&|v, _| v.iter().map(|x| x.abs()).sum())]);
        }
    }
}

#[test]
fn maxima_report_their_first_position() {
    let pool = op("MaxPool", 12).with("kernel_shape", [2, 2]);
    let (x, y) = ("f32[1, 2, 2, 3] 1 5 5 5 0 2 -3 -2 nan -1 -4 -5", "f32[1, 2, 1, 2] 5 5 -1 nan");
    pool.check(&[x], &[y, "i64[1, 2, 1, 2] 1 1 9 8"]);
    pool.with("storage_order", 1).check(&[x], &[y, "i64[1, 2, 1, 2] 2 2 7 10"]);
    let padded = op("MaxPool", 12).with("kernel_shape", [2]).with("pads", [1, 0]);
    padded.check(&["i8[1, 1, 2] -128 -5"], &["i8[1, 1, 2] -128 -5", "i64[1, 1, 2] 0 1"]);
}

#[test]
fn unpooling_puts_values_back() {
    let unpool = op("MaxUnpool", 22).with("kernel_shape", [2]).with("strides", [2]);
    let (x, at) = ("f32[1, 1, 2] 7 8", "i64[1, 1, 2] 1 2");
    unpool
        .check(&[x, at], &["f32[1, 1, 4] 0 7 8 0"])
        .check(&[x, at, "i64[3] 1 1 5"], &["f32[1, 1, 5] 0 7 8 0 0"]);
    unpool.refuses(&[x, "i64[1, 1, 2] 1 4"], "4");
}

#[test]
fn global_pools_and_local_response() {
    let x = "f32[1, 2, 1, 2] 3 -4 0 1";
    op("GlobalAveragePool", 22).check(&[x], &["f32[1, 2, 1, 1] -0.5 0.5"]);
    op("GlobalMaxPool", 22).check(&[x], &["f32[1, 2, 1, 1] 3 1"]);
    op("GlobalLpPool", 22).check(&[x], &["f32[1, 2, 1, 1] 5 1"]);
    // An even window reaches further towards later channels.
    let lrn = op("LRN", 13).with("size", 2).with("alpha", 2.0).with("beta", 1.0);
    lrn.check(&["f32[1, 3, 1] 1 2 3"], &["f32[1, 3, 1] 0.1666667 0.1428571 0.3"]);
}

#[test]
fn a_window_far_larger_than_the_image_visits_only_the_image() {
    // Visiting every tap would take hours.
    let pool = |name| {
        let case = op(name, 22).with("kernel_shape", [1 << 20; 2]).with("strides", [1 << 20; 2]);
        case.with("ceil_mode", 1)
    };
    let x = "f32[1, 1, 2, 3] 1 2 3 4 9 5";
    pool("AveragePool").check(&[x], &["f32[1, 1, 1, 1] 4"]);
    pool("MaxPool").check(&[x], &["f32[1, 1, 1, 1] 9", "i64[1, 1, 1, 1] 4"]);
    let padded = op("MaxPool", 22).with("kernel_shape", [17]).with("dilations", [2]);
    padded.with("pads", [16, 16]).check(&["f32[1, 1, 3] 1 2 3"], &["f32[1, 1, 3] 3 2 3"]);
}
