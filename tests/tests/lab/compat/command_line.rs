//! Subcommands, flags, their variables, defaults and values, as `-h` gives them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use lb_tests::{Outcome, binary, releases};

use super::assert_none_lost;

/// Adds a line for each thing that a script may rely on, in `command` and its subcommands.
fn describe(program: &Path, command: &str, facts: &mut BTreeSet<String>) {
    let mut help = Command::new(program);
    let help = Outcome::of(help.env_clear().args(command.split_whitespace()).arg("-h")).success();
    let (mut section, mut argument, mut positionals) = ("", String::new(), 0);
    for line in help.lines() {
        let text = line.trim_start();
        let indent = line.len() - text.len();
        // What precedes the description, such as `-c, --config <FILE>`.
        let synopsis = text.split("  ").next().unwrap_or_default();
        match (section, indent) {
            (_, 0) => section = line,
            ("Commands:", 2) if synopsis != "help" => {
                let subcommand = format!("{command} {synopsis}");
                describe(program, &subcommand, facts);
                facts.insert(subcommand);
            }
            ("Arguments:", 2) => {
                positionals += 1;
                argument = format!("{command} argument {positionals}");
                facts.insert(argument.clone());
            }
            (_, 2 | 6) if text.starts_with('-') => {
                let takes_value = if synopsis.contains('<') { " VALUE" } else { "" };
                for flag in synopsis.split([' ', ',', '[']).filter(|it| it.starts_with('-')) {
                    argument = format!("{command} {flag}{takes_value}");
                    facts.insert(argument.clone());
                }
            }
            _ => {}
        }
        for note in text.split('[').filter_map(|it| it.split_once(']')?.0.split_once(": ")) {
            let (kind, values) = (note.0.replace("aliases", "alias"), note.1.split(", "));
            // A default such as "the API's" is prose.
            let values = values.filter(|value| !value.contains([' ', '\'']));
            facts.extend(values.map(|value| format!("{argument} [{kind}: {value}]")));
        }
    }
}

fn facts(program: &Path) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    describe(program, "", &mut facts);
    facts
}

#[test]
fn every_subcommand_and_flag_is_still_there() {
    let current = facts(&binary());
    for release in releases() {
        let released = facts(&release.binary);
        // One of each kind, so that a change in the help's layout cannot empty the comparison.
        for fact in [
            " backend drain argument 2",
            " receiver up -c VALUE",
            " status --json",
            " init kubeadm --api-vip VALUE [alias: --vip]",
            " run --socket VALUE [env: FAIRLEAD_SOCKET=]",
            " flows --limit VALUE [default: 1000]",
            " completions argument 1 [possible values: zsh]",
        ] {
            assert!(released.contains(fact), "{fact:?} is not among {released:#?}");
        }
        assert_none_lost("subcommands and flags", &released, &current);
    }
}
