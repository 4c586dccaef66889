//! Holds the stand-in to results that `examples/record.rs` took from a GPU.

mod common;

use common::{probes, stand_in};

#[test]
fn the_probes_run() {
    assert!(!probes::record(&stand_in()).is_empty());
}

#[test]
fn the_probes_match_an_h100() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/recorded/h100.txt");
    let recorded = std::fs::read_to_string(path).expect("the recording exists");
    let (device, recorded) = recorded.split_once('\n').expect("the first line names the device");
    assert!(device.contains("H100"), "recorded on {device}");

    let computed = probes::record(&stand_in());
    assert_eq!(recorded.lines().count(), computed.lines().count(), "the probes have changed since the recording");
    let (mut probe, mut differences) = ("", Vec::new());
    for (recorded, computed) in recorded.lines().zip(computed.lines()) {
        if !computed.starts_with(' ') {
            probe = computed;
        }
        if recorded != computed {
            differences.push(format!("{probe}\n  hardware {recorded}\n  stand-in {computed}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
