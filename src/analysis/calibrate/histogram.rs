//! Histograms of activations, and the calibration methods that choose a clipping threshold from
//! them.

/// The number of bins: eight for each of int8's 255 steps.
const BINS: usize = 2048;

/// How the range of a layer's input is chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Clips nothing that the samples had.
    MinMax,
    /// Keeps this percentage of the values.
    Percentile(f64),
    /// Loses the least information, by the Kullback-Leibler divergence.
    Entropy,
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::MinMax => write!(f, "min-max"),
            Self::Percentile(share) => write!(f, "percentile {share}"),
            Self::Entropy => write!(f, "entropy"),
        }
    }
}

/// Counts of magnitudes. Zeros are left out: every range has them exactly, and after a ReLU they
/// would outweigh the rest.
pub struct Histogram {
    most: f32,
    counts: Vec<u64>,
}

impl Histogram {
    /// An empty histogram for magnitudes up to `most`.
    pub fn new(most: f32) -> Self {
        Self { most, counts: vec![0; BINS] }
    }

    pub fn add(&mut self, value: f32) {
        if value != 0.0 {
            self.counts[((value.abs() / self.most * BINS as f32) as usize).min(BINS - 1)] += 1;
        }
    }

    /// The clipping threshold by `method`. `steps` is the number of quantisation levels from 0 to
    /// the threshold.
    pub fn limit(&self, method: Method, steps: usize) -> f32 {
        let total: u64 = self.counts.iter().sum();
        let bins = match method {
            _ if total == 0 => BINS,
            Method::MinMax => BINS,
            Method::Percentile(share) => {
                let mut below = 0;
                let is_enough = |count: &u64| {
                    below += count;
                    below as f64 >= total as f64 * share / 100.0
                };
                self.counts.iter().position(is_enough).map_or(BINS, |last| last + 1)
            }
            Method::Entropy => {
                let losses =
                    (steps..=BINS).rev().map(|bins| (bins, self.divergence(bins, steps, total)));
                losses.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(BINS, |(bins, _)| bins)
            }
        };
        self.most * (bins as f32 / BINS as f32)
    }

    /// The Kullback-Leibler divergence between the distribution clipped to the first `bins` and its
    /// quantisation. The quantised one gets no share of what is clipped, so clipping always costs.
    fn divergence(&self, bins: usize, steps: usize, total: u64) -> f64 {
        let (kept, clipped) = self.counts.split_at(bins);
        let mut sum = 0.0;
        for step in 0..steps {
            let part = &kept[step * bins / steps..(step + 1) * bins / steps];
            let used = part.iter().filter(|&&count| count > 0).count().max(1);
            let spread = part.iter().sum::<u64>().max(1) as f64 / used as f64;
            for (bin, &count) in part.iter().enumerate() {
                let is_last = step + 1 == steps && bin + 1 == part.len();
                let count = (count + if is_last { clipped.iter().sum() } else { 0 }) as f64;
                sum += if count > 0.0 { count * (count / spread).ln() } else { 0.0 };
            }
        }
        sum / total as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(values: &[f32]) -> Histogram {
        let mut histogram = Histogram::new(values.iter().fold(0.0, |most, x| x.abs().max(most)));
        values.iter().for_each(|&value| histogram.add(value));
        histogram
    }

    #[test]
    fn an_outlier_is_clipped_unless_the_method_keeps_all() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut values: Vec<f32> = (0..200_000).map(|_| random.f32() - random.f32()).collect();
        values.push(-10.0);
        let histogram = of(&values);
        assert_eq!(histogram.limit(Method::MinMax, 128), 10.0);
        assert_eq!(histogram.limit(Method::Percentile(100.0), 128), 10.0);
        // A share of `(1 - x)^2` lies beyond `x`.
        assert!((histogram.limit(Method::Percentile(99.0), 128) - 0.9).abs() < 0.01);
        assert!((0.9..2.0).contains(&histogram.limit(Method::Entropy, 128)));
    }

    #[test]
    fn one_value_or_none_is_never_clipped() {
        for method in [Method::MinMax, Method::Percentile(50.0), Method::Entropy] {
            assert_eq!(of(&[0.0; 9]).limit(method, 128), 0.0);
            assert_eq!(of(&[0.0, 3.0, 3.0]).limit(method, 255), 3.0);
        }
    }
}
