/* The byte stream to the host: connections, greetings and frames. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "wire.h"

void channel_init(int fd, bool listening);
void channel_receive(void);
void channel_flush(void);
/* Gives back the memory of buffers that are empty. */
void channel_rest(void);
/* True if there is input that the last `channel_receive` left for the next turn. */
bool channel_busy(void);
bool channel_connected(void);
/* Queues a frame and returns its payload for the caller to fill, or NULL if there is no room now. */
char *channel_frame(enum frame frame, int detail, uint64_t number, size_t size);
