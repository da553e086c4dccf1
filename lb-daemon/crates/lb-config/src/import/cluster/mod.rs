//! The `kubernetes` section, from the files of MetalLB and of kube-vip's cloud provider.

mod kube_vip;
mod metallb;
mod objects;
mod placement;
mod ranges;
mod services;

use std::collections::HashSet;

pub use objects::{METALLB_KINDS, is_read, takes_key};

use super::document::{self, Item};
use super::input::Format;
use super::report::{Place, Report};
use super::{Import, Input};
use crate::values::quote;
use crate::{writer, yaml};
use lb_core::limits::{MAX_POOL_RANGES, MAX_POOLS};
use lb_core::model::{AddressPool, Bgp, Kubernetes, Placement, Speaker};
use objects::Objects;

struct SourcePool {
    place: Place,
    pool: AddressPool,
    announcement: Announcement,
}

enum Announcement {
    Layer2 { interface: Option<String> },
    Bgp,
}

pub fn import(inputs: &[Input], import: &mut Import<'_>) {
    let report = &mut import.report;
    let of = |format| inputs.iter().filter(move |input| input.format == format);
    let (mut documents, mut configs) = (Vec::new(), Vec::new());
    for input in of(Format::ClusterObjects) {
        let parsed = yaml::parse_all(&input.text, &input.place.file);
        let parsed = parsed.map_err(|error| report.errors.push(error)).unwrap_or_default();
        documents.extend(parsed.into_iter().map(|node| (input, node)));
    }
    for input in of(Format::MetallbConfig) {
        configs.extend(document::parse(input, report).map(|node| (input, node)));
    }
    let objects = documents.iter().flat_map(|(input, node)| Item::root(input, node).objects());
    let objects = Objects::sort(objects, report);
    let configs: Vec<_> = configs.iter().map(|(input, node)| Item::root(input, node)).collect();

    let errors_before = report.errors.len();
    let (mut pools, speaker) = metallb::read(&objects, &configs, report);
    pools.extend(objects.kube_vip.iter().flat_map(|map| kube_vip::read(map, report)));
    let pools = separate(pools, report);
    if report.errors.len() > errors_before {
        return;
    }
    let Some(place) = pools.first().map(|first| first.place.clone()) else {
        return report_no_pool(inputs, import);
    };
    let section = Kubernetes {
        kubeconfig: import.options.kubeconfig.clone(),
        class: services::review(objects.of("Service"), report),
        ..writer::kubernetes(pools.iter().map(|it| it.pool.clone()).collect())
    };
    let bgp = speaker.clone().map(|it| Bgp { speaker: Some(it), reply_via_gateway: false });
    let trial = (Some(section.clone()), bgp);
    if let Some(fault) = writer::fault(|config| (config.kubernetes, config.bgp) = trial) {
        return report.error(&place, fault, "correct it in a copy of the file");
    }
    let groups = placement::choose_groups(&pools, import);
    let pools = section.pools.into_iter().zip(groups).map(|(it, vrrp)| AddressPool { vrrp, ..it });
    import.writer.config.kubernetes = Some(Kubernetes { pools: pools.collect(), ..section });
    if import.options.kubeconfig.is_none() {
        let text = "In a pod, Fairlead uses its service account. Outside the cluster, add `kubeconfig: PATH`.";
        import.writer.comment("kubernetes", text);
    }
    if let Some(speaker) = speaker {
        add_speaker(speaker, &place, import);
    }
}

fn report_no_pool(inputs: &[Input], Import { options, report, .. }: &mut Import<'_>) {
    let is_ours = |it: &Input| matches!(it.format, Format::ClusterObjects | Format::MetallbConfig);
    let Some(first) = inputs.first() else { return };
    if options.kubeconfig.is_some() || options.vrrp_id.is_some() {
        let text = "`--kubeconfig` and `--vrrp-id` are unused: the files have no address pool";
        report.note(&first.place, text);
    }
    // A ConfigMap of HAProxy's often comes with its Namespace and its Service.
    if inputs.iter().all(is_ours)
        && report.errors.is_empty()
        && !report.notes.iter().any(|note| note.left_out)
    {
        let help = "give MetalLB's IPAddressPools or kube-vip's ConfigMap too";
        report.error(&first.place, "there is no address pool to import", help);
    }
}

/// Gives each name and each address to the first pool that has it.
fn separate(pools: Vec<SourcePool>, report: &mut Report) -> Vec<SourcePool> {
    let (mut kept, mut names, mut count) = (Vec::<SourcePool>::new(), HashSet::new(), 0);
    for mut each in pools {
        let name = quote(&each.pool.name);
        count += each.pool.addresses.len();
        if names.len() == MAX_POOLS {
            report.give_up(&each.place, MAX_POOLS, "pools");
        } else if count > MAX_POOL_RANGES {
            report.give_up(&each.place, MAX_POOL_RANGES, "ranges in all pools");
        } else if !names.insert(each.pool.name.clone()) {
            let help = "give each file once, and import one cluster at a time";
            report.error(&each.place, format!("two pools are named {name}"), help);
            continue;
        }
        if !report.spend(&each.place, count * each.pool.addresses.len()) {
            break;
        }
        for SourcePool { pool: earlier, .. } in &kept {
            let rest = ranges::without(&each.pool.addresses, &earlier.addresses);
            if rest != each.pool.addresses {
                let text = format!(
                    "pool {name} loses the addresses that pool {} has too, since pools cannot overlap",
                    quote(&earlier.name)
                );
                report.leave_out(&each.place, text);
                each.pool.addresses = rest;
            }
        }
        kept.extend(Some(each).filter(|each| !each.pool.addresses.is_empty()));
    }
    kept
}

fn add_speaker(speaker: Speaker, place: &Place, import: &mut Import<'_>) {
    let config = &mut import.writer.config;
    if config.bgp.is_some() {
        let text = "MetalLB's BGP settings are not carried over: `bgp` is routed-lb's, and announces the pools too";
        return import.report.leave_out(place, text);
    }
    let placement = config.placements();
    for vip in config.vips().into_iter().filter(|vip| placement(*vip) == Placement::Interface) {
        let text = format!(
            "VIP {vip} is in no VRRP group, so with MetalLB's peers it is now routed; put it in a group to keep it on its segment"
        );
        import.report.leave_out(place, text);
    }
    config.bgp = Some(Bgp { speaker: Some(speaker), reply_via_gateway: false });
    import.writer.comment("bgp", "The routers must accept a session from each balancer's address.");
}
