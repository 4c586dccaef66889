//! Graphs of kernel launches.

use std::ffi::c_uint;

use super::module::KernelParams;
use super::{Handle, Out, Status, call, check_flags, produce};
use crate::driver::{Driver, Graph};
use crate::status::Error;

/// Creates an empty graph.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphCreate(graph: Out<Handle>, flags: c_uint) -> Status {
    produce("cuGraphCreate", graph, || {
        check_flags(flags, 0)?;
        Ok(Driver::lock()?.graphs.insert(Graph::default()))
    })
}

/// Adds a launch to a graph, with the values that its arguments have now.
///
/// # Safety
/// `dependencies` must have `count` elements, and the arguments in `params` must match the kernel's parameters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphAddKernelNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
    params: Option<&KernelParams>,
) -> Status {
    produce("cuGraphAddKernelNode", node, || {
        let (mut driver, device) = Driver::lock_current()?;
        let params = params.ok_or(Error::InvalidValue)?;
        let dependencies = match count {
            0 => &[],
            _ if dependencies.is_null() => return Err(Error::InvalidValue),
            // SAFETY: the caller's array has `count` elements.
            _ => unsafe { std::slice::from_raw_parts(dependencies, count) },
        };
        // SAFETY: the caller's arguments match the kernel's parameters.
        let launch = unsafe { params.prepare(&mut driver, device) }?;
        driver.graphs.get(graph)?.add(params.function, launch, dependencies)
    })
}

/// Adds one edge, which is either plain or programmatic. `data` is its `CUgraphEdgeData`.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphAddDependencies_v2(
    graph: Handle,
    from: Option<&Handle>,
    to: Option<&Handle>,
    data: Option<&[u8; 8]>,
    count: usize,
) -> Status {
    call("cuGraphAddDependencies", || {
        let (Some(&from), Some(&to), 1) = (from, to, count) else { return Err(Error::NotSupported) };
        let programmatic = match data {
            None | Some([0, 0, 0, 0, 0, 0, 0, 0]) => false,
            Some([1, 0, 1, 0, 0, 0, 0, 0]) => true,
            _ => return Err(Error::NotSupported),
        };
        Driver::lock()?.graphs.get(graph)?.connect(from, to, programmatic)
    })
}

/// Replaces the launch of one node of an executable graph.
///
/// # Safety
/// The arguments in `params` must match the kernel's parameters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphExecKernelNodeSetParams(
    executable: Handle,
    node: Handle,
    params: Option<&KernelParams>,
) -> Status {
    call("cuGraphExecKernelNodeSetParams", || {
        let ((mut driver, device), params) = (Driver::lock_current()?, params.ok_or(Error::InvalidValue)?);
        // SAFETY: the caller's arguments match the kernel's parameters.
        let launch = unsafe { params.prepare(&mut driver, device) }?;
        driver.update_node(executable, node, params.function, launch)
    })
}

/// Makes an executable snapshot of a graph. No flags are supported.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) -> Status {
    produce("cuGraphInstantiateWithFlags", executable, || {
        check_flags(flags, 0)?;
        Driver::lock_current()?.0.instantiate_graph(graph)
    })
}

/// Queues the nodes of an executable graph, in a shuffled order that respects its edges.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call("cuGraphLaunch", || {
        let (mut driver, device) = Driver::lock_current()?;
        driver.launch_graph(device, executable, stream)
    })
}

/// Destroys an executable graph. Launches of it that are queued still run.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    call("cuGraphExecDestroy", || Driver::lock()?.executables.remove(executable).map(drop))
}

/// Destroys a graph, leaving its executable snapshots.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call("cuGraphDestroy", || Driver::lock()?.graphs.remove(graph).map(drop))
}
