/* What the agent does only as a service on a bootable disk. */
#pragma once

/* Takes its place in the running system, and returns the port to the host. Exits if there is none. */
int service_start(void);
