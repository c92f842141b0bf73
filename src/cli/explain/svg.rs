//! Draws the kernel graph as SVG, with each kernel in a row below those that it reads.

use std::collections::HashMap;

use anyshape_program::{Procedure, Slot, Step};

use super::Kernel;
use super::profile::Profile;

/// A box, and the grid that boxes are placed on, in pixels.
const BOX: [usize; 2] = [280, 36];
const GRID: [usize; 2] = [320, 58];

/// What fits a box at its font size.
const CHARACTERS: usize = 42;

#[derive(Default)]
struct Drawing {
    /// The boxes in each row so far.
    rows: Vec<usize>,
    edges: String,
    boxes: String,
}

/// A column and a row.
type Place = [usize; 2];

pub fn draw(procedure: &Procedure, profile: Option<&Profile>) -> String {
    let mut drawing = Drawing::default();
    drawing.add(procedure, &[], profile);
    let Drawing { rows, edges, boxes } = drawing;
    let (width, height) =
        (rows.iter().max().unwrap_or(&1) * GRID[0] + 20, rows.len() * GRID[1] + 20);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='monospace' font-size='10.5'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <g fill='none' stroke='#888'>\n{edges}</g>\n{boxes}</svg>\n"
    )
}

/// Escapes `text` for XML, so that names from a model stay text.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '<' | '>' | '\'' | '"' => format!("&#{};", u32::from(c)),
        _ if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') => "?".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

fn fitted(text: &str) -> String {
    let mut short: String = text.chars().take(CHARACTERS).collect();
    short.extend((short.len() < text.len()).then_some('…'));
    escaped(&short)
}

impl Drawing {
    /// Draws a procedure whose inputs come from the boxes `outer`. Gives those of its outputs.
    fn add(
        &mut self,
        procedure: &Procedure,
        outer: &[Place],
        profile: Option<&Profile>,
    ) -> Vec<Place> {
        let mut makers: HashMap<Slot, Vec<Place>> = HashMap::new();
        let sources = |makers: &HashMap<Slot, Vec<Place>>,
                       slots: &mut dyn Iterator<Item = Slot>| {
            let found: Vec<Place> =
                slots.filter_map(|slot| makers.get(&slot)).flatten().copied().collect();
            if found.is_empty() { outer.to_vec() } else { found }
        };
        for step in &procedure.steps {
            match step {
                Step::Launch(launch) => {
                    let above = sources(&makers, &mut launch.inputs.iter().copied());
                    let place = self.kernel(Kernel { procedure, launch }, &above, profile);
                    launch
                        .outputs
                        .iter()
                        .for_each(|&slot| makers.entry(slot).or_default().push(place));
                }
                Step::Call(call) => {
                    let above = sources(&makers, &mut call.args.iter().map(|arg| arg.slot));
                    let ends: Vec<Place> = call
                        .bodies
                        .iter()
                        .flat_map(|body| self.add(body, &above, profile))
                        .collect();
                    // A native operator has no kernels, so arrows pass through it.
                    let ends = if call.bodies.is_empty() { above } else { ends };
                    let results =
                        (0..call.results.len()).map(|n| Slot::new(call.first_result.get() + n));
                    makers.extend(results.map(|slot| (slot, ends.clone())));
                }
                Step::Bind(_) | Step::Define(_) => {}
            }
        }
        let mut ends = sources(&makers, &mut procedure.outputs.iter().map(|(_, view)| view.slot));
        ends.sort_unstable();
        ends.dedup();
        ends
    }

    fn kernel(&mut self, kernel: Kernel<'_>, above: &[Place], profile: Option<&Profile>) -> Place {
        let row = above.iter().map(|[_, row]| row + 1).max().unwrap_or(0);
        self.rows.resize(self.rows.len().max(row + 1), 0);
        let place = [self.rows[row], row];
        self.rows[row] += 1;

        let corner = |[column, row]: Place| (20 + column * GRID[0], 20 + row * GRID[1]);
        let ((x, y), [width, height]) = (corner(place), BOX);
        for &source in above {
            let (from_x, from_y) = corner(source);
            self.edges += &if source[1] + 1 == row {
                format!(
                    "<path d='M{} {}L{} {y}'/>\n",
                    from_x + width / 2,
                    from_y + height,
                    x + width / 2
                )
            } else {
                // An edge that skips rows runs beside the boxes.
                let (from, to) =
                    ((from_x + width, from_y + height / 2), (x + width, y + height / 2));
                format!(
                    "<path d='M{} {}C{} {1} {} {5} {} {}'/>\n",
                    from.0,
                    from.1,
                    from.0 + 45,
                    to.0 + 45,
                    to.0,
                    to.1
                )
            };
        }
        let cost = profile
            .and_then(|profile| Some((profile.of(kernel.launch)?.seconds, profile.longest())));
        let fill = cost.map_or("#eee".into(), |(seconds, longest)| {
            format!("hsl(12,90%,{:.0}%)", 97.0 - 40.0 * seconds / longest.max(1e-9))
        });
        let nodes = kernel.launch.about.nodes.join(", ");
        let detail =
            cost.map_or(nodes.clone(), |(seconds, _)| format!("{:.3} ms  {nodes}", seconds * 1e3));
        let (title, hint) =
            (fitted(&kernel.title()), escaped(&format!("{}: {nodes}", kernel.title())));
        self.boxes += &format!(
            "<g transform='translate({x} {y})'><title>{hint}</title>\
             <rect width='{width}' height='{height}' rx='4' fill='{fill}' stroke='#444'/>\
             <text x='6' y='14' font-weight='bold'>{title}</text><text x='6' y='29'>{}</text></g>\n",
            fitted(&detail)
        );
        place
    }
}
