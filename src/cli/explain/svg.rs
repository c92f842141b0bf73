//! Draws a [`Diagram`] as SVG. A long one is cut into columns that together have about the shape of a
//! screen, and dagre lays out each.
//!
//! It uses only shapes, text and hexadecimal colours, which every renderer has.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use dagre::graph::{Graph, GraphOptions};
use dagre::layout::types::Point;
use dagre::{EdgeLabel, LayoutOptions, NodeLabel};

use super::diagram::{Diagram, Item, Role};

/// The size of a box, and of the stub of an arrow that goes on in another column, in pixels.
const BOX: [f64; 2] = [252.0, 42.0];
const STUB: [f64; 2] = [96.0, 16.0];

/// The characters of a box's line, the font's size, and a character's width once it is hinted.
const CHARACTERS: usize = 34;
const FONT_SIZE: f64 = 11.0;
const ADVANCE: f64 = 7.0;

/// The space around the picture and between its columns, and the height of the legend.
const MARGIN: f64 = 16.0;
const LEGEND: f64 = 44.0;

/// The boxes along the longest path of a column that fits a screen, and a screen's aspect ratio.
const SCREEN_ROWS: usize = 12;
const ASPECT: f64 = 1.9;

const PORT: &str = "#dbeafe";
const PLAIN: &str = "#f3f4f6";
const FRAME: &str = "#6d28d9";
const ARROW: &str = "#6b7280";

/// A column's elements, and its width and height.
struct Column {
    body: String,
    size: [f64; 2],
}

pub fn draw(diagram: &Diagram) -> String {
    let size = |columns: &[Column]| {
        let width: f64 = columns.iter().map(|column| column.size[0] + MARGIN).sum();
        [width, columns.iter().map(|column| column.size[1]).fold(0.0, f64::max)]
    };
    let mut rows = SCREEN_ROWS;
    let columns = loop {
        let columns = Vec::from_iter(cut(diagram, rows).into_iter().map(|it| column(diagram, it)));
        let [width, height] = size(&columns);
        if columns.len() <= 1 || width <= ASPECT * (height + LEGEND).max(BOX[1] * 24.0) {
            break columns;
        }
        rows += rows / 4;
    };
    let [width, height] = size(&columns);
    let (legend, legend_width) = legend(diagram);
    let (width, height) =
        ((width + MARGIN).max(legend_width).ceil(), (height + LEGEND + MARGIN).ceil());
    let (mut body, mut left) = (String::new(), MARGIN);
    for column in columns {
        body += &format!("<g transform='translate({left:.0} {LEGEND})'>\n{}</g>\n", column.body);
        left += column.size[0] + MARGIN;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-family='monospace' font-size='{FONT_SIZE}'>\n\
         <rect width='{width}' height='{height}' fill='#ffffff'/>\n{legend}{body}</svg>\n"
    )
}

/// Cuts the items that are not ports into columns whose longest path has about `rows` items. A cut
/// is made where the fewest arrows cross it, and never within a folded layer.
fn cut(diagram: &Diagram, rows: usize) -> Vec<Range<usize>> {
    let items = &diagram.items;
    let mut start = items.iter().take_while(|item| item.role == Role::Input).count();
    let end = start + items[start..].iter().take_while(|item| !item.is_port()).count();
    let crossings = |at: usize| {
        let sources = items[at..].iter().flat_map(|item| item.sources.range(..at));
        BTreeSet::from_iter(sources.filter(|&&source| !items[source].is_port())).len()
    };
    let mut columns = Vec::new();
    loop {
        let mut depths: Vec<usize> = Vec::new();
        for item in &items[start..end] {
            let above = item.sources.range(start..).map(|source| depths[source - start]).max();
            depths.push((above.unwrap_or(0) + 1).max(depths.last().copied().unwrap_or(0)));
        }
        let is_free = |at: &usize| {
            diagram.repeats.iter().all(|it| *at <= it.items.start || *at >= it.items.end)
        };
        let depth = |at: usize| depths[at - start - 1];
        let places = (start + 1..end).filter(is_free).filter(|&at| 3 * depth(at) >= 2 * rows);
        let best =
            places.min_by_key(|&at| (depth(at).saturating_sub(rows), crossings(at), end - at));
        match best.filter(|_| depth(end) > rows + 1) {
            Some(at) => columns.push(std::mem::replace(&mut start, at)..at),
            None => {
                columns.push(start..end);
                return columns;
            }
        }
    }
}

/// What a node of a column's layout is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Item(usize),
    /// Where the result of an item in an earlier column arrives.
    From(usize),
    /// Where the result of an item leaves for a later column.
    Onward(usize),
    /// The frame of a folded layer.
    Frame(usize),
}

fn column(diagram: &Diagram, range: Range<usize>) -> Column {
    let items = &diagram.items;
    let is_first = items[..range.start].iter().all(Item::is_port);
    let is_last = items[range.end..].iter().all(Item::is_port);
    // An input is drawn in each column that reads it, and an output where it is complete.
    let is_here = |position: usize| match items[position].role {
        Role::Output => match items[position].sources.last() {
            Some(&last) if !items[last].is_port() => range.contains(&last),
            _ => is_last,
        },
        Role::Input => is_first && items.iter().all(|item| !item.sources.contains(&position)),
        _ => range.contains(&position),
    };
    let (mut nodes, mut edges) = (BTreeSet::new(), BTreeSet::new());
    for (position, item) in items.iter().enumerate() {
        nodes.extend(is_here(position).then_some(Node::Item(position)));
        edges.extend(item.sources.iter().filter_map(|&source| {
            let is_near = range.contains(&source);
            match is_here(position) {
                true if is_near || items[source].is_port() => {
                    Some([Node::Item(source), Node::Item(position)])
                }
                true => Some([Node::From(source), Node::Item(position)]),
                false => is_near.then_some([Node::Item(source), Node::Onward(source)]),
            }
        }));
    }
    nodes.extend(edges.iter().flatten());
    if nodes.is_empty() {
        return Column { body: String::new(), size: [0.0; 2] };
    }

    let id = |node: Node| format!("{node:?}");
    let mut graph =
        Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
    for &node in &nodes {
        let [width, height] = match node {
            Node::Item(position) if items[position].is_port() => port_size(&items[position]),
            Node::Item(_) => BOX,
            _ => STUB,
        };
        graph.set_node(id(node), Some(NodeLabel { width, height, ..Default::default() }));
    }
    let frames =
        diagram.repeats.iter().enumerate().filter(|(_, it)| range.contains(&it.items.start));
    for (number, repeat) in frames {
        graph.set_node(id(Node::Frame(number)), Some(NodeLabel::default()));
        nodes.insert(Node::Frame(number));
        for member in repeat.items.clone() {
            graph.set_parent(&id(Node::Item(member)), Some(&id(Node::Frame(number))));
        }
    }
    for &[from, to] in &edges {
        graph.set_edge(id(from), id(to), Some(EdgeLabel::default()), None);
    }
    let spacing =
        LayoutOptions { nodesep: 14.0, edgesep: 12.0, ranksep: 18.0, ..Default::default() };
    dagre::layout(&mut graph, Some(spacing));

    let (mut arrows, mut shapes, mut size) = (String::new(), String::new(), [0f64; 2]);
    for &[from, to] in &edges {
        let points = graph.edge(&id(from), &id(to), None).map_or(&[][..], |edge| &edge.points);
        size[0] = points.iter().map(|point| point.x).fold(size[0], f64::max);
        arrows += &arrow(points);
    }
    for node in nodes {
        let Some(&NodeLabel { x: Some(x), y: Some(y), width, height, .. }) = graph.node(&id(node))
        else {
            continue;
        };
        let (left, top) = (x - width / 2.0, y - height / 2.0);
        // A frame's count is written to its right.
        let beside = if let Node::Frame(_) = node { 44.0 } else { 0.0 };
        size = [size[0].max(left + width + beside), size[1].max(top + height)];
        let shape = shape(diagram, node, [width, height]);
        shapes += &format!("<g transform='translate({left:.1} {top:.1})'>{shape}</g>\n");
    }
    Column { body: arrows + &shapes, size }
}

fn port_size(port: &Item) -> [f64; 2] {
    let longest =
        port.title.chars().count().max(without_formulas(&port.ty).chars().count()).min(CHARACTERS);
    [longest as f64 * ADVANCE + 16.0, 30.0]
}

fn shape(diagram: &Diagram, node: Node, size @ [width, _]: [f64; 2]) -> String {
    let stub = |words: &str, item: &Item| {
        let name = item.number.map_or(cut_start(&item.title, 7), |number| format!("#{number}"));
        rectangle(size, 8.0, "#ffffff", ARROW)
            + &text([width / 2.0, 12.0], "text-anchor='middle'", &words.replace('_', &name))
    };
    let item = match node {
        Node::Item(position) => &diagram.items[position],
        Node::From(source) => return stub("from _", &diagram.items[source]),
        Node::Onward(source) => return stub("_ goes on", &diagram.items[source]),
        Node::Frame(number) => {
            let style = format!("font-size='16' font-weight='bold' fill='{FRAME}'");
            let count = format!("×{}", diagram.repeats[number].count);
            return rectangle(size, 8.0, "none", FRAME)
                + &text([width + 4.0, 18.0], &style, &count);
        }
    };
    let line = |row: f64, style: &str, words: &str| text([7.0, 12.5 * row], style, words);
    let ty = cut_middle(&without_formulas(&item.ty), CHARACTERS);
    if item.is_port() {
        let name = line(1.0, "font-weight='bold'", &cut_start(&item.title, CHARACTERS));
        return rectangle(size, 10.0, PORT, "#1d4ed8") + &name + &line(2.0, "", &ty);
    }
    let title =
        format!("{}{}", item.number.map(|n| format!("#{n} ")).unwrap_or_default(), item.title);
    let time = item.seconds.map(|seconds| format!("{:.2} ms", seconds * 1e3)).unwrap_or_default();
    let fill =
        item.seconds.map_or(PLAIN.into(), |seconds| heat(seconds / longest(diagram).max(1e-9)));
    [
        format!(
            "<title>{}</title>",
            escaped(&format!("{title} {}\n{}", item.ty, item.nodes.join("\n")))
        ),
        rectangle(size, 3.0, &fill, "#374151"),
        line(1.0, "font-weight='bold'", &cut_middle(&title, CHARACTERS - time.len() - 1)),
        text([width - 7.0, 12.5], "text-anchor='end'", &time),
        line(2.0, "", &cut_start(&common_name(&item.nodes), CHARACTERS)),
        line(3.0, "fill='#374151'", &ty),
    ]
    .concat()
}

/// The time of the slowest box, or 0 if none was timed.
fn longest(diagram: &Diagram) -> f64 {
    diagram.items.iter().filter_map(|item| item.seconds).fold(0.0, f64::max)
}

/// A colour from white to orange, on which black text stays legible.
fn heat(share: f64) -> String {
    let [red, green, blue] = [(255.0, 251.0), (250.0, 130.0), (240.0, 60.0)]
        .map(|(cold, hot): (f64, f64)| (cold + (hot - cold) * share) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// The legend, and the width that it needs.
fn legend(diagram: &Diagram) -> (String, f64) {
    let slowest = longest(diagram);
    let mut entries = vec![(PORT.to_owned(), "#1d4ed8", "input or output".to_owned())];
    let kernel = "kernel: operator, source nodes, result";
    entries.push((if slowest > 0.0 { heat(0.0) } else { PLAIN.into() }, "#374151", kernel.into()));
    if slowest > 0.0 {
        entries.push((heat(1.0), "#374151", format!("slowest, {:.2} ms", slowest * 1e3)));
    }
    if !diagram.repeats.is_empty() {
        let times = if slowest > 0.0 { ", with the time of all" } else { "" };
        entries.push(("none".into(), FRAME, format!("first of ×N equal layers{times}")));
    }
    let (mut body, mut left) = (String::new(), MARGIN);
    for (fill, stroke, meaning) in entries {
        let (swatch, words) =
            (rectangle([22.0, 13.0], 3.0, &fill, stroke), text([28.0, 10.5], "", &meaning));
        body += &format!("<g transform='translate({left:.0} 12)'>{swatch}{words}</g>\n");
        left += 52.0 + meaning.chars().count() as f64 * ADVANCE;
    }
    (body, left)
}

/// A line through `points` with rounded corners, and a head at the last.
fn arrow(points: &[Point]) -> String {
    let [first, .., last] = points else { return String::new() };
    let mut path = format!("M{:.1} {:.1}", first.x, first.y);
    for around in points.windows(3) {
        let corner = &around[1];
        let [from, to] =
            [&around[0], &around[2]].map(|it| [it.x.midpoint(corner.x), it.y.midpoint(corner.y)]);
        path += &format!(
            "L{:.1} {:.1}Q{:.1} {:.1} {:.1} {:.1}",
            from[0], from[1], corner.x, corner.y, to[0], to[1]
        );
    }
    let before = &points[points.len() - 2];
    let angle = (last.y - before.y).atan2(last.x - before.x).to_degrees();
    format!(
        "<path d='{path}L{x:.1} {y:.1}' fill='none' stroke='{ARROW}'/>\
         <polygon points='0,0 -7,3.5 -7,-3.5' fill='{ARROW}' transform='translate({x:.1} {y:.1}) rotate({angle:.0})'/>\n",
        x = last.x,
        y = last.y,
    )
}

fn rectangle([width, height]: [f64; 2], radius: f64, fill: &str, stroke: &str) -> String {
    format!(
        "<rect width='{width:.1}' height='{height:.1}' rx='{radius}' fill='{fill}' stroke='{stroke}'/>"
    )
}

fn text([x, y]: [f64; 2], style: &str, words: &str) -> String {
    if words.is_empty() {
        String::new()
    } else {
        format!("<text x='{x:.1}' y='{y:.1}' {style}>{}</text>", escaped(words))
    }
}

/// Escapes `text` for XML, so that names from a model stay text.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '<' | '>' | '\'' | '"' | '\n' => format!("&#{};", u32::from(c)),
        _ if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') => "?".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

/// The longest path that most of `names` lie under, such as their layer's. Else the first name, and
/// how many follow.
fn common_name(names: &[String]) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    for name in names {
        name.match_indices('/').for_each(|(at, _)| *counts.entry(&name[..at]).or_default() += 1);
    }
    let shared = counts
        .into_iter()
        .filter(|(path, count)| !path.is_empty() && *count > 1 && 2 * count > names.len());
    match (shared.map(|(path, _)| path).max_by_key(|path| path.len()), names) {
        (Some(path), _) => path.to_owned(),
        (None, [first, rest @ ..]) if !rest.is_empty() => format!("{first} +{}", rest.len()),
        (None, _) => names.concat(),
    }
}

/// A type that is too long for a box, with an ellipsis for each size that is a formula.
fn without_formulas(ty: &str) -> String {
    let sizes = ty.strip_suffix(']').and_then(|rest| rest.split_once('['));
    let Some((dtype, sizes)) = sizes.filter(|_| ty.chars().count() > CHARACTERS) else {
        return ty.to_owned();
    };
    let mut depth = 0;
    let sizes = sizes.split(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    });
    let sizes =
        sizes.map(str::trim).map(|size| if size.contains([' ', '*', '/']) { "…" } else { size });
    format!("{dtype}[{}]", sizes.collect::<Vec<_>>().join(", "))
}

/// At most `length` characters of a name, whose end says the most.
fn cut_start(name: &str, length: usize) -> String {
    match name.chars().count().checked_sub(length) {
        None | Some(0) => name.to_owned(),
        Some(extra) => ['…'].into_iter().chain(name.chars().skip(extra + 1)).collect(),
    }
}

/// At most `length` characters of a text whose two ends say the most.
fn cut_middle(text: &str, length: usize) -> String {
    let start: String = text.chars().take(length / 3).collect();
    start.clone() + &cut_start(&text[start.len()..], length - length / 3)
}
