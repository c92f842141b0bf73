//! A pass may add a symbol in the middle of a graph.

use anyshape_core::{Dim, Sym, Tensor};
use anyshape_graph::{Graph, Op};

const TWO_BINDS: &str = "anyshape 1
    %x: i64[n] = input x
    %flipped = neg %x
    %last: i64[] = compute %x as $0[n - 1]
    %bound = bind %last as late
    require late >= 0 and late <= n
    %y: i64[late] = slice %flipped starts [0] steps [1]
    output y = %y";

/// `graph` with a size from data, `early`, bound at its `neg` and added to each result of that.
fn with_early_symbol(graph: &Graph, relate: impl Fn(&mut Graph, &Dim)) -> Graph {
    let pass = |new: &mut Graph, id, args: &[_]| {
        if graph[id].op.name() != "neg" {
            return Ok(None);
        }
        let first = new.compute(&[], |s, _| s.load(args[0], [Dim::ZERO]))?;
        let early = new.size_from(first, "early")?;
        relate(new, &early);
        let (negated, early) = (new.add(graph[id].op.clone(), args)?, new.dim(&early)?);
        new.map(anyshape_core::scalar::Binary::Add, &[negated, early]).map(Some)
    };
    graph.rebuild(pass).unwrap()
}

fn run(graph: &Graph, x: &[i64]) -> Option<Vec<i64>> {
    let outputs = graph.interpret(&[Tensor::new(&[x.len()], x).unwrap()]).ok()?;
    Some(outputs[0].as_slice().unwrap().to_vec())
}

#[test]
fn earlier_symbols_keep_their_ids_until_lowering() {
    let graph = with_early_symbol(&Graph::parse(TWO_BINDS).unwrap(), |_, _| {});
    let names = |graph: &Graph| {
        Vec::from_iter(graph.facts().symbols().iter().map(|it| it.name.to_string()))
    };
    graph.verify().unwrap();
    assert_eq!(names(&graph), ["n", "late", "early"]);
    assert_eq!(run(&graph, &[10, 7, 2]), Some(vec![0, 3]));

    let ordered = graph.with_symbols_in_binding_order();
    ordered.verify().unwrap();
    assert_eq!(names(&ordered), ["n", "early", "late"]);
    assert_eq!(
        run(&Graph::parse(&graph.text().to_string()).unwrap(), &[10, 7, 2]),
        Some(vec![0, 3])
    );
}

#[test]
fn an_equation_never_makes_a_node_wait_for_a_later_symbol() {
    let late = Dim::from(Sym::new(1));
    let graph = with_early_symbol(&Graph::parse(TWO_BINDS).unwrap(), |graph, early| {
        graph.require(early.equals(&late)).unwrap();
    });
    let graph = graph.tidied().unwrap();
    graph.verify().unwrap();
    assert_eq!(graph.ids().filter(|&id| matches!(graph[id].op, Op::Bind(_))).count(), 2);
    assert_eq!(run(&graph, &[2, 7, 2]), Some(vec![0, -5]));
    assert_eq!(run(&graph, &[1, 7, 2]), None);
}
