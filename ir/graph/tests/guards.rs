//! When guards are checked.

use anyshape_core::Tensor;
use anyshape_graph::Graph;

/// Each guard on `k` implies `n > 4`, which frees the earlier load of its own test.
#[test]
fn what_a_late_guard_implies_is_checked_before_it_is_used() {
    for guards in ["k >= 0\nrequire k == n - 5", "min(n, k) >= 5", "k >= 5\nrequire k == n"] {
        let text = format!(
            "anyshape 1
            %x: i64[n] = input x
            %fifth: i64[] = compute %x as if(n > 4, $0[4], i64(0))
            %k = bind %fifth as k
            require {guards}
            output k = %k"
        );
        let graph = Graph::parse(&text).unwrap().tidied().unwrap();
        let early = graph.guards().iter().filter(|guard| guard.cond.syms_needed() == 1);
        let early: Vec<_> =
            early.map(|guard| graph.names().show(&guard.cond).to_string()).collect();
        assert_eq!(early, ["n >= 5"], "{guards}");
        let error = graph.interpret(&[Tensor::new(&[1], &[0i64]).unwrap()]).unwrap_err();
        assert!(error.to_string().contains("at least 5"), "{error}");
    }
}
