//! Which part of a buffer a range of a kernel's tasks can touch.

use anyshape_core::Dim;

/// Bounds some of a kernel's loads or stores. A buffer that has several is touched within their hull, and one
/// that has none may be touched anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// The buffer's position among the launch's inputs and then its outputs.
    pub buffer: usize,
    /// Applied in order, they take a range of tasks to a range of bytes.
    pub maps: Vec<RangeMap>,
}

/// A monotonic map between ranges of numbers. Each run of `from` numbers maps into a run of `to`, as the rows
/// of each image do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RangeMap<N = Dim> {
    /// The length of a run before the map.
    pub from: N,
    /// The length of a run after it.
    pub to: N,
    /// With `None`, the numbers share the run in parts that differ by at most one.
    pub window: Option<Window<N>>,
}

/// Maps number `n` of a run to `reach` numbers from `n * step - before` on, as far as those lie within the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window<N = Dim> {
    /// How far it moves for each number.
    pub step: i64,
    /// How far it starts before the run.
    pub before: N,
    /// Its length.
    pub reach: i64,
}

impl RangeMap {
    /// Cuts each run of `total` into `parts`.
    pub fn shares(parts: &Dim, total: &Dim) -> Self {
        Self { from: parts.clone(), to: total.clone(), window: None }
    }

    /// Maps `count` neighbours to one number.
    pub fn merge(count: &Dim) -> Self {
        Self {
            from: count.clone(),
            to: Dim::ONE,
            window: Some(Window { step: 0, before: Dim::ZERO, reach: 1 }),
        }
    }

    /// Cuts each run of `total` into `parts` of `length`, of which the last may be shorter.
    pub fn chunks(parts: &Dim, total: &Dim, length: i64) -> Self {
        Self {
            window: Some(Window { step: length, before: Dim::ZERO, reach: length }),
            ..Self::shares(parts, total)
        }
    }

    /// Its dims.
    pub fn dims(&self) -> impl Iterator<Item = &Dim> {
        [&self.from, &self.to].into_iter().chain(self.window.as_ref().map(|it| &it.before))
    }

    /// The map at the sizes that `value` gives, unless one is undefined or a run is empty.
    pub fn eval(&self, value: impl Fn(&Dim) -> Option<i64>) -> Option<RangeMap<i64>> {
        let window = match &self.window {
            Some(it) => Some(Window { step: it.step, before: value(&it.before)?, reach: it.reach }),
            None => None,
        };
        let [from, to] = [&self.from, &self.to].map(|length| value(length).filter(|&it| it > 0));
        Some(RangeMap { from: from?, to: to?, window })
    }
}

impl RangeMap<i64> {
    /// The least number that `start` or any after it maps to.
    pub fn start(&self, start: i64) -> i64 {
        let (run, n) = (start / self.from, start % self.from);
        let within = match self.window {
            Some(Window { step, before, .. }) => (n * step - before).clamp(0, self.to),
            None => n * (self.to / self.from) + n.min(self.to % self.from),
        };
        run * self.to + within
    }

    /// The end of what the numbers before `end` map to.
    pub fn end(&self, end: i64) -> i64 {
        match self.window {
            Some(Window { step, before, reach }) if end > 0 => {
                let (run, n) = ((end - 1) / self.from, (end - 1) % self.from);
                run * self.to + (n * step - before + reach).clamp(0, self.to)
            }
            Some(_) => 0,
            None => self.start(end),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_stays_within_its_run_and_shares_cover_theirs() {
        let image =
            |map: RangeMap<i64>| Vec::from_iter((0..4).map(|n| map.start(n)..map.end(n + 1)));
        assert_eq!(
            image(RangeMap {
                from: 3,
                to: 5,
                window: Some(Window { step: 2, before: 1, reach: 3 })
            }),
            [0..2, 1..4, 3..5, 5..7]
        );
        assert_eq!(image(RangeMap { from: 3, to: 5, window: None }), [0..2, 2..4, 4..5, 5..7]);
    }
}
