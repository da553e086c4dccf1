//! `fairlead flows` and `fairlead trace`.

use serde_json::Value;

use super::client::Client;
use super::table::{self, Tone, age, counted, or_dash, paint};
use super::{args, note, print, print_json};
use lb_core::status::FlowList;
use lb_core::status::Trace;

fn path(name: &str, parameters: &[(&str, Option<&str>)]) -> String {
    let given = parameters.iter().filter_map(|(name, value)| Some((name, (*value)?)));
    format!(
        "{name}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish()
    )
}

pub fn flows(client: &Client, args: &args::Flows) -> anyhow::Result<()> {
    let limit = args.limit.to_string();
    let parameters = [
        ("service", args.service.as_deref()),
        ("backend", args.backend.as_deref()),
        ("client", args.client.as_deref()),
        ("vip", args.vip.as_deref()),
        ("state", args.state.as_deref()),
        ("limit", Some(&limit)),
    ];
    let path = path("flows", &parameters);
    if args.json {
        return print_json(&client.get::<Value>(&path)?);
    }
    let FlowList { flows, total } = client.get(&path)?;
    let rows = flows.iter().map(|flow| {
        [
            flow.service.clone(),
            flow.client.to_string(),
            format!("{}/{}", flow.vip, flow.protocol),
            flow.backend.clone(),
            flow.backend_address.to_string(),
            or_dash(flow.nat_source),
            flow.state.clone(),
            age(flow.age_seconds),
            age(flow.idle_seconds),
            if flow.synced { "peer" } else { "here" }.into(),
        ]
    });
    let headings = [
        "SERVICE",
        "CLIENT",
        "VIP",
        "BACKEND",
        "ADDRESS",
        "NAT SOURCE",
        "*STATE",
        ">AGE",
        ">IDLE",
        "OPENED",
    ];
    print(&table::render("", headings, rows))?;
    let truncated = if total > flows.len() as u64 {
        format!(", {} shown; raise --limit for more", flows.len())
    } else {
        String::new()
    };
    note(&format!("{}{truncated}", counted(total, "flow")));
    Ok(())
}

pub fn trace(client: &Client, args: &args::Trace) -> anyhow::Result<()> {
    let protocol = if args.udp { "udp" } else { "tcp" };
    let path = path(
        "trace",
        &[
            ("client", Some(&args.client)),
            ("vip", Some(&args.vip)),
            ("protocol", Some(protocol)),
            ("server_name", args.server_name.as_deref()),
        ],
    );
    if args.json {
        return print_json(&client.get::<Value>(&path)?);
    }
    let trace: Trace = client.get(&path)?;
    let tone = match trace.verdict.as_str() {
        "forward" => Tone::Good,
        "pass" => Tone::Notice,
        _ => Tone::Bad,
    };
    let mut out =
        format!("{}: {}\n", paint(&trace.verdict, tone), paint(&trace.reason, Tone::Plain));
    let connection = if trace.existing { "open, in the flow table" } else { "new" };
    let details = [
        ("service", trace.service),
        ("connection", trace.backend.is_some().then(|| connection.into())),
        ("backend", trace.backend),
        ("address", trace.backend_address.map(|address| address.to_string())),
        ("mode", trace.forward.map(|mode| mode.to_string())),
        ("interface", trace.interface),
        ("next hop", trace.next_hop_mac),
    ];
    for (label, value) in details {
        out.extend(value.map(|value| format!("  {label:11}{}\n", paint(&value, Tone::Plain))));
    }
    print(&out)
}
