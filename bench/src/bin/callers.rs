//! Calls one model from many threads, and prints the time of every call as JSON.

use std::path::PathBuf;
use std::time::Instant;

use anyshape::Options;
use anyshape_bench::{Result, read_inputs};
use clap::Parser;
use serde_json::json;

#[derive(Parser)]
struct Args {
    model: PathBuf,
    /// The inputs of the calls. Each caller cycles through them from a different start
    #[arg(long, required = true)]
    inputs: Vec<PathBuf>,
    #[arg(long)]
    threads: usize,
    #[arg(long)]
    callers: usize,
    #[arg(long)]
    seconds: f64,
    /// Skip the padding of this mask input, and join the calls with a batcher
    #[arg(long)]
    batch_by: Option<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let options = Options::new().threads(args.threads);
    let model =
        args.batch_by.iter().fold(options, |it, mask| it.skip_padding(mask)).load(&args.model)?;
    model.wait_until_optimized()?;
    let batcher = args.batch_by.as_ref().map(|_| model.new_batcher()).transpose()?;
    let calls: Vec<_> = args.inputs.iter().map(|path| read_inputs(path)).collect::<Result<_>>()?;
    for inputs in &calls {
        model.run(inputs.clone())?;
    }
    let start = Instant::now();
    let caller = |number: usize| -> Result<Vec<f64>> {
        let turns = calls.iter().cycle().skip(number * calls.len() / args.callers);
        let turns = turns.take_while(|_| start.elapsed().as_secs_f64() < args.seconds);
        let time = |inputs: &Vec<_>| {
            let start = Instant::now();
            match &batcher {
                Some(batcher) => model.run_batched(inputs.clone(), batcher)?,
                None => model.run(inputs.clone())?,
            };
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        turns.map(time).collect()
    };
    let times: Vec<Vec<f64>> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..args.callers).map(|n| scope.spawn(move || caller(n))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a caller panicked"))
            .collect::<Result<_>>()
    })?;
    println!("{}", json!({ "seconds": start.elapsed().as_secs_f64(), "calls_ms": times.concat() }));
    Ok(())
}
