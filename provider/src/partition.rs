//! Cuts a graph into stages that alternate between anyshape and ONNX Runtime.
//!
//! A stage reads only itself and earlier stages, so each of ours is convex and can be fused into one
//! node. There are as few as the longest chain of changes between the engines allows.

use std::collections::{BTreeMap, HashMap};

use anyshape_onnx::proto;

#[derive(Debug, PartialEq, Eq)]
pub struct Stage {
    pub is_ours: bool,
    /// The positions of its nodes, in increasing order.
    pub members: Vec<usize>,
}

/// For each of `nodes`, the positions of the nodes whose outputs it reads.
pub fn producers(nodes: &[proto::Node]) -> Vec<Vec<usize>> {
    let computed = nodes.iter().enumerate();
    let computed = computed.flat_map(|(n, node)| node.output.iter().map(move |it| (&**it, n)));
    let computed: HashMap<&str, usize> = computed.collect();
    let of_node = |node| {
        let reads = anyshape_onnx::reads(node).into_iter();
        reads.filter_map(|name| computed.get(name).copied()).collect()
    };
    nodes.iter().map(of_node).collect()
}

/// The stages of a graph whose nodes are in a topological order.
pub fn stages(producers: &[Vec<usize>], is_ours: impl Fn(usize) -> bool) -> Vec<Stage> {
    // Our levels are the even ones. First each node takes the earliest that it can.
    let mut levels: Vec<usize> = Vec::new();
    for (n, operands) in producers.iter().enumerate() {
        let earliest = operands.iter().map(|&operand| levels[operand]).max().unwrap_or(0);
        levels.push(earliest + usize::from(earliest.is_multiple_of(2) != is_ours(n)));
    }
    // Then each of ours sinks to its first user. That keeps shape arithmetic and masks in the
    // partition that needs them, where they are symbolic or fused.
    let mut first_use = vec![None::<usize>; levels.len()];
    for (n, operands) in producers.iter().enumerate().rev() {
        if let Some(user) = first_use[n].filter(|_| is_ours(n)) {
            levels[n] = user - user % 2;
        }
        for &operand in operands {
            first_use[operand] = Some(first_use[operand].map_or(levels[n], |it| it.min(levels[n])));
        }
    }
    let mut members = BTreeMap::<usize, Vec<usize>>::new();
    levels.iter().enumerate().for_each(|(n, &level)| members.entry(level).or_default().push(n));
    let stage = |(level, members): (usize, _)| Stage { is_ours: level.is_multiple_of(2), members };
    members.into_iter().map(stage).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(producers: &[&[usize]], theirs: &[usize]) -> Vec<Vec<usize>> {
        let producers = Vec::from_iter(producers.iter().map(|it| it.to_vec()));
        stages(&producers, |n| !theirs.contains(&n)).into_iter().map(|it| it.members).collect()
    }

    #[test]
    fn a_node_joins_the_partition_of_its_user() {
        // Node 0 prepares a mask for node 2, which also needs the foreign node 1.
        assert_eq!(members(&[&[], &[], &[0, 1]], &[1]), [vec![1], vec![0, 2]]);
    }

    #[test]
    fn parallel_foreign_nodes_share_a_stage() {
        let diamond: [&[usize]; 5] = [&[], &[0], &[0], &[2], &[1, 3]];
        assert_eq!(members(&diamond, &[1, 3]), [vec![0, 2], vec![1, 3], vec![4]]);
    }

    #[test]
    fn no_stage_of_any_small_graph_reads_a_later_one() {
        const NODES: usize = 5;
        for (edges, theirs) in (0..1 << 10).flat_map(|e| (0..1 << NODES).map(move |t| (e, t))) {
            let reads =
                |n: usize| (0..n).filter(|m| edges >> (n * (n - 1) / 2 + m) & 1 == 1).collect();
            let (producers, is_ours) =
                (Vec::from_iter((0..NODES).map(reads)), |n| theirs >> n & 1 == 0);
            let mut done = Vec::new();
            for stage in stages(&producers, is_ours) {
                done.extend(stage.members.iter().copied());
                for &n in &stage.members {
                    assert_eq!(stage.is_ours, is_ours(n));
                    assert!(producers[n].iter().all(|operand| done.contains(operand)));
                }
            }
            assert_eq!(done.len(), NODES);
        }
    }
}
