"""An agent that has been asked to exit."""

import asyncio
from contextlib import closing, suppress

from kernelfarm.devices.agent.agent import Agent
from kernelfarm.devices.agent.neighbours import AgentSlot
from kernelfarm.devices.settings import AgentSettings
from kernelfarm.rpc.transport.channels import Endpoint
from support.lab import Lab


def test_an_agent_that_waits_to_exit_leaves_no_drain_with_a_tracker_that_has_returned(tmp_path):
    async def leave_during_a_self_test(address, slot):
        agent = Agent(AgentSettings(tracker=address, key="pi", name="pi"), Endpoint(address), None, slot)
        (asked := asyncio.Event()).set()
        async with agent._hardware:
            leaving = asyncio.create_task(agent.leave_after(asked))
            await asyncio.sleep(0)
            with suppress(TimeoutError):
                await asyncio.wait_for(agent._stay_registered(), 2)
        await leaving

    with Lab(tmp_path) as lab, closing(AgentSlot(lab.address, ())) as slot:
        asyncio.run(leave_during_a_self_test(lab.address, slot))
        assert not any(device.draining for device in lab.client.status().devices)
