//! Prints, as JSON, a model's memory after a small call, a large one, and many more small ones.

use std::path::PathBuf;

use anyshape::Options;
use anyshape_bench::{Result, read_inputs};
use clap::Parser;
use serde_json::json;

#[derive(Parser)]
struct Args {
    model: PathBuf,
    small: PathBuf,
    large: PathBuf,
    #[arg(long)]
    threads: usize,
}

fn resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next());
    Ok(1024 * kibibytes.ok_or("the kernel reports no resident size")?.parse::<usize>()?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let model = Options::new().threads(args.threads).load(&args.model)?;
    model.wait_until_optimized()?;
    let mut stages = Vec::new();
    for (folder, calls) in [(&args.small, 1), (&args.large, 1), (&args.small, 100)] {
        let inputs = read_inputs(folder)?;
        (0..calls).try_for_each(|_| model.run(inputs.clone()).map(drop))?;
        let (workspace, resident) = (model.stats().workspace_bytes, resident_bytes()?);
        stages.push(json!({ "calls": calls, "workspace": workspace, "resident": resident }));
    }
    println!("{}", json!(stages));
    Ok(())
}
