"""Agents that speak the whole protocol but have no worker, for tests that run no kernel."""

import asyncio
import contextlib
import threading
import time

from kernelfarm.rpc.transport.channels import Endpoint
from lab_simulation import simulate_agent

from support.lab import eventually


@contextlib.contextmanager
def simulated_agents(lab, keys):
    """`keys` maps each device's name to its key. They come back when their tracker does."""
    endpoint = Endpoint.find(lab.address, lab.credentials and lab.credentials / "device.json")
    done = threading.Event()

    async def run():
        async with endpoint.open_async() as channel:
            agents = [asyncio.create_task(simulate_agent(endpoint, channel, *pair)) for pair in keys.items()]
            await asyncio.to_thread(done.wait)
            for agent in agents:
                agent.cancel()
            await asyncio.wait(agents)

    def are_connected():
        time.sleep(len(keys) / 1000)  # Asking for a large lab's status all the time would slow its tracker.
        return {each.name for each in lab.client.status().devices if each.last_seen == 0} >= set(keys)

    thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
    thread.start()
    try:
        eventually(are_connected, 120)
        yield
    finally:
        done.set()
        thread.join()
