//! Which addresses each Service has, and which it should get.

use std::net::IpAddr;

use super::Inputs;
use super::allocator::Allocator;
use super::request::Request;
use super::reserved::Reserved;
use super::warning::Reason::{AddressUnavailable, NoPool, OutsidePools};
use super::warning::Warnings;
use crate::backends::Family;
use crate::model::AddressPool;

#[derive(Clone, Default)]
pub struct Assignment {
    /// Those in its status that it keeps.
    pub held: Vec<IpAddr>,
    /// The same, less any that the file has taken since.
    pub served: Vec<IpAddr>,
    /// What its status should say.
    pub wanted: Vec<IpAddr>,
    /// The user has asked for another address than one that it holds.
    pub is_moving: bool,
}

/// `requests` are oldest first, and the result is in their order.
pub fn assign(
    inputs: &Inputs<'_>,
    requests: &[Request<'_>],
    warnings: &mut Warnings,
) -> Vec<Assignment> {
    let mut allocator = Allocator::new(&inputs.kubernetes.pools, Reserved::new(inputs));
    let mut assignments = confirm_statuses(&mut allocator, requests, warnings);
    let mut open = Vec::new();
    for (request, assignment) in requests.iter().zip(&mut assignments) {
        assignment.is_moving =
            assignment.held.iter().any(|&it| must_move(allocator.pools, request, it));
        let claim = inputs.claims.get(&request.service.uid);
        match claim.filter(|claim| claim.resource_version == request.service.resource_version) {
            Some(claim) => {
                claim.addresses.iter().for_each(|&address| allocator.take(address, request));
                assignment.wanted.clone_from(&claim.addresses);
            }
            None => open.push((request, assignment)),
        }
    }
    // One that asks for an address goes before one that would take any.
    open.sort_by_key(|(request, _)| request.addresses.is_empty());
    for (request, assignment) in open {
        assignment.wanted = complete(&mut allocator, request, &assignment.held, warnings);
    }
    assignments
}

/// Lets each Service keep what its status says, unless that is somebody else's.
fn confirm_statuses<'a>(
    allocator: &mut Allocator<'a>,
    requests: &'a [Request<'a>],
    warnings: &mut Warnings,
) -> Vec<Assignment> {
    let mut listed = Vec::new();
    for (index, Request { service, record, .. }) in requests.iter().enumerate() {
        for &family in &service.families {
            let address = service.ingress.iter().copied().find(|&it| Family::of(it) == family);
            let is_known = |address| record.is_some_and(|it| it.addresses.contains(&address));
            listed.extend(address.map(|address| (index, address, is_known(address))));
        }
    }
    listed.sort_by_key(|&(.., is_known)| !is_known);
    let mut assignments = vec![Assignment::default(); requests.len()];
    for (index, address, is_known) in listed {
        let request = &requests[index];
        let mut warn = |message| warnings.add(request.service, AddressUnavailable.because(message));
        // MetalLB shares across namespaces, and what it gave out stays.
        let is_stranger = |other: &&Request<'_>| {
            other.service.namespace != request.service.namespace
                && (request.share.is_none() || other.share != request.share)
        };
        let is_anothers = allocator.holders_of(address).first().is_some_and(is_stranger);
        let owner = allocator.reserved.owner(address);
        match owner.or(is_anothers.then(|| "in use in another namespace".into())) {
            Some(owner) if !is_known => {
                warn(format!("The status names {address}, which is {owner}."));
                continue;
            }
            // A kubelet with no `--node-ip` can report the VIP that its node holds.
            Some(owner) if !is_anothers => warn(format!("{address} has also become {owner}.")),
            _ => {}
        }
        if let Err(problem) = allocator.has_room_for(address) {
            warnings.add(request.service, problem);
            continue;
        }
        allocator.take(address, request);
        assignments[index].held.push(address);
        let is_served = !allocator.reserved.of_file.contains(&address);
        assignments[index].served.extend(is_served.then_some(address));
    }
    assignments
}

/// The addresses that a Service should have, given those that it holds.
fn complete<'a>(
    allocator: &mut Allocator<'a>,
    request: &'a Request<'a>,
    held: &[IpAddr],
    warnings: &mut Warnings,
) -> Vec<IpAddr> {
    let (mut wanted, mut problems, mut is_short) = (Vec::new(), Vec::new(), false);
    for &family in &request.service.families {
        let current = held.iter().copied().find(|&it| Family::of(it) == family);
        if let Some(address) = current.filter(|&it| !must_move(allocator.pools, request, it)) {
            wanted.push(address);
            problems.extend(irregularity(allocator.pools, request, address).map(|fault| {
                OutsidePools.because(format!(
                    "{address} {fault}. The Service keeps it until its fairlead/addresses or fairlead/pool is changed."
                ))
            }));
        } else if request.is_valid {
            let found = allocator.find(request, family);
            wanted.extend(found.as_ref().ok().copied().or(current));
            let is_needed = current.is_some()
                || request.service.requires_all_families
                || request.address_of(family).is_some();
            is_short |= found.is_err() && is_needed;
            problems.extend(found.err());
        }
    }
    // A second family that is only preferred is no fault if no pool has it.
    if !is_short && !wanted.is_empty() {
        problems.retain(|problem| problem.reason != NoPool);
    }
    problems.into_iter().for_each(|problem| warnings.add(request.service, problem));
    if is_short && held.is_empty() {
        return Vec::new();
    }
    wanted.iter().for_each(|&address| allocator.take(address, request));
    wanted
}

fn is_as_asked(pools: &[AddressPool], request: &Request<'_>, address: IpAddr) -> bool {
    match (request.address_of(Family::of(address)), request.pool) {
        (Some(asked), _) => asked == address,
        (None, Some(name)) => pools.iter().any(|pool| pool.name == name && pool.contains(address)),
        (None, None) => true,
    }
}

fn must_move(pools: &[AddressPool], request: &Request<'_>, address: IpAddr) -> bool {
    request.is_valid
        && !is_as_asked(pools, request, address)
        && request.record.is_some_and(|record| record.address_request != request.address_text())
}

/// Completes "ADDRESS ...", for one that a Service keeps but would not get now.
fn irregularity(
    pools: &[AddressPool],
    request: &Request<'_>,
    address: IpAddr,
) -> Option<&'static str> {
    match pools.iter().find(|pool| pool.contains(address)) {
        None => Some("is in no pool"),
        Some(pool) if !pool.admits(&request.service.namespace) => {
            Some("is in a pool that is not for this namespace")
        }
        Some(_) => {
            (!is_as_asked(pools, request, address)).then_some("is not what the Service asks for")
        }
    }
}
