//! Small kernels, for the cases that the manual spells out and for each fault that is detected.

use crate::block::{self, Grid};
use crate::memory::Global;
use crate::{Result, kernel};

/// Runs `body` in two warps, with the thread's number in `%r0`, the address of 16 bytes of shared
/// memory for it in `%rd0`, and that of 16 global bytes in `%rd3`. Returns each thread's `%r1`.
fn run(body: &str) -> Result<Vec<u32>> {
    let (_, kernels) = kernel::load(&format!(
        ".target sm_80\n.extern .shared .align 16 .b8 shared[];
        .visible .entry test(.param .u64 out) .reqntid 64 {{
            .reg .pred %p<2>; .reg .b32 %r<4>; .reg .b64 %rd<4>;
            mov.u32 %r0, %tid.x; mad.wide.u32 %rd0, %r0, 16, shared;
            ld.param.b64 %rd3, [out]; mad.wide.u32 %rd3, %r0, 16, %rd3;
            {body}
            st.global.b32 [%rd3], %r1; ret;
        }}"
    ))?;
    let mut memory = Global::default();
    let out = memory.allocate(1024);
    block::run(
        &kernels[0],
        &Grid { blocks: 1, shared_bytes: 1024, arguments: vec![out] },
        &mut memory,
    )?;
    let words = memory.find(out, 1024).unwrap().chunks(16);
    Ok(words.map(|it| u32::from_le_bytes(it[..4].try_into().unwrap())).collect())
}

#[test]
fn edges_of_arithmetic() {
    for (body, expected) in [
        ("shr.s32 %r1, -8, 40;", u32::MAX),
        ("shr.u32 %r1, -8, 1;", 0x7fff_fffc),
        ("shl.b32 %r1, 1, 32;", 0),
        ("mul.hi.s32 %r1, -2, 3;", u32::MAX),
        ("mul.hi.u32 %r1, -2, 3;", 2),
        ("bfe.s32 %r1, 0x80, 4, 4;", -8i32 as u32),
        ("bfi.b32 %r1, 5, -1, 4, 4;", 0xffff_ff5f),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x8741U;", 0xff77_4411),
        ("min.u32 %r1, -1, 2;", 2),
        ("cvt.s32.s8 %r1, 0x180;", -128i32 as u32),
        ("cvt.rzi.s32.f32 %r1, 0f7F800000;", i32::MAX as u32),
        ("cvt.rni.f32.f32 %r1, 0f40200000;", 2f32.to_bits()),
        ("cvt.rn.f16x2.f32 %r1, 0f3F800000, 0f40000000;", 0x3c00_4000),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000;", 0x3f80_2000),
        // Just above a tie, by less than `f32` can tell.
        ("cvt.rn.f16.f64 %r1, 0d3FF0020000000001;", 0x3c01),
        ("max.f32 %r1, 0f7FC00000, 0f3F800000;", 1f32.to_bits()),
        ("min.f32 %r1, 0f00000000, 0f80000000;", (-0f32).to_bits()),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r1, 1, 2, %p0;", 2),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r1, 1, 2, %p0;", 1),
    ] {
        assert_eq!(run(body).unwrap()[0], expected, "{body}");
    }
}

#[test]
fn lanes_that_diverge_meet_again_for_a_shuffle() {
    // The loop lies after the shuffle, so the first lanes to leave it have to wait there.
    let body = "mov.b32 %r2, 0; bra.uni LOOP;
        JOIN: xor.b32 %r3, %r0, 1; shfl.sync.idx.b32 %r1, %r2, %r3, 31, -1; bra.uni END;
        LOOP: setp.lt.u32 %p0, %r2, %r0; @!%p0 bra JOIN; add.s32 %r2, %r2, 1; bra.uni LOOP;
        END:";
    assert_eq!(run(body).unwrap(), Vec::from_iter((0..64).map(|thread| thread ^ 1)));
}

#[test]
fn faults_are_errors() {
    let copy = "cp.async.cg.shared.global [%rd0], [%rd3], 16, 0; cp.async.commit_group;";
    let (store, load) = ("st.shared.b32 [%rd0], %r0;", "ld.shared.b32 %r1, [shared+16];");
    assert_eq!(run(&format!("{store} bar.sync 0; {load}")).unwrap(), [1; 64]);
    assert_eq!(run(&format!("{copy} cp.async.wait_group 0; bar.sync 0; {load}")).unwrap(), [0; 64]);
    for (body, message) in [
        (&*format!("{store} {load}"), "data race"),
        (&format!("{load} {store}"), "data race"),
        (&format!("{copy} cp.async.wait_group 1; bar.sync 0; {load}"), "data race"),
        ("ld.shared.b32 %r1, [%rd0+2];", "misaligned"),
        ("ld.shared.b32 %r1, [%rd3];", "not in shared memory"),
        ("ld.global.b32 %r1, [%rd0];", "not in global memory"),
        ("ld.global.b32 %r1, [%rd3+16];", "not in global memory"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 0;", "the same barrier"),
        ("setp.lt.u32 %p0, %r0, 9; @%p0 bra END; bar.sync 0; END:", "only some lanes"),
        ("sin.approx.f32 %r1, %r0;", "unknown instruction"),
        ("add.rz.f32 %r1, %r0, %r0;", "unknown instruction"),
        ("add.s32 %r1, %r0;", "unknown instruction"),
        ("mov.u32 %r1, %laneid;", "unknown register"),
    ] {
        let error = run(body).unwrap_err();
        assert!(error.contains(message), "{body}: {error}");
    }
}
